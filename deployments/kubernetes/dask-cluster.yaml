# Not for `kubectl apply`: each run makes a cluster from this, scales it and removes it.
# The run adds a suffix to the name, and variables that turn off usage reports and Dask's own
# memory limit.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: lesionflow
  namespace: lesionflow
spec:
  idleTimeout: 3600  # removes the cluster of a run that was killed
  scheduler:
    spec:
      automountServiceAccountToken: false
      containers:
        - name: scheduler
          image: lesionflow:0.2.0
          args: [dask, scheduler, --no-dashboard]
          ports:
            - {name: tcp-comm, containerPort: 8786, protocol: TCP}
            - {name: http-dashboard, containerPort: 8787, protocol: TCP}
          readinessProbe:
            httpGet: {port: http-dashboard, path: /health}
          resources:
            requests: {cpu: "1", memory: 2Gi}
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: lesionflow
        dask.org/component: scheduler
      ports:
        - {name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP}
        - {name: http-dashboard, port: 8787, targetPort: http-dashboard, protocol: TCP}
  worker:
    replicas: 0
    spec:
      automountServiceAccountToken: false
      containers:
        - name: worker
          image: lesionflow:0.2.0
          args:
            - dask
            - worker
            - --name=$(DASK_WORKER_NAME)
            - --nthreads=4
            - --no-dashboard
            # The limit below holds. Dask's own would be smaller, the more cores the node has.
            - --memory-limit=0
          envFrom:
            - secretRef: {name: lesionflow-storage}
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {memory: 8Gi}  # add `nvidia.com/gpu: 1` for a GPU
