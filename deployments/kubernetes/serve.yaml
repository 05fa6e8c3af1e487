# `lesion serve` inside the cluster. It needs namespace.yaml, and:
#   kubectl -n lesionflow create secret generic lesionflow-storage --from-env-file=storage.env
#   kubectl -n lesionflow create configmap lesionflow-cluster \
#     --from-file=kubernetes.toml --from-file=kubernetes/dask-cluster.yaml
# The UI is on the pod's loopback: kubectl -n lesionflow port-forward deployment/serve 4200
apiVersion: v1
kind: ServiceAccount
metadata:
  name: serve
  namespace: lesionflow
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: serve
  namespace: lesionflow
rules:
  - apiGroups: [kubernetes.dask.org]
    resources: [daskclusters, daskworkergroups, daskautoscalers]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [pods, pods/log, services]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: serve
  namespace: lesionflow
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: serve}
subjects:
  - {kind: ServiceAccount, name: serve, namespace: lesionflow}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: serve
  namespace: lesionflow
spec:
  replicas: 1
  strategy: {type: Recreate}  # a lock on object storage covers one machine only
  selector:
    matchLabels: {app: lesionflow-serve}
  template:
    metadata:
      labels: {app: lesionflow-serve}
    spec:
      serviceAccountName: serve
      terminationGracePeriodSeconds: 60
      containers:
        - name: serve
          image: lesionflow:0.2.0
          args:
            - lesion
            - serve
            - --workspace=s3://BUCKET/workspace
            - --every=15m
            - --port=4200
            - --cluster=/etc/lesionflow/kubernetes.toml
          envFrom:
            - secretRef: {name: lesionflow-storage}
          resources:
            requests: {cpu: "1", memory: 4Gi}
          securityContext: {runAsNonRoot: true, allowPrivilegeEscalation: false}
          volumeMounts:
            - {name: cluster, mountPath: /etc/lesionflow, readOnly: true}
      volumes:
        - name: cluster
          configMap:
            name: lesionflow-cluster
            items:
              - {key: kubernetes.toml, path: kubernetes.toml}
              - {key: dask-cluster.yaml, path: kubernetes/dask-cluster.yaml}
