apiVersion: v1
kind: Namespace
metadata:
  name: lesionflow
---
# Whoever reaches a Dask scheduler can run code on its workers, and Dask's operator has no TLS.
# This needs a network plug-in that enforces policies.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: private
  namespace: lesionflow
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
        # The operator asks the scheduler how many workers it wants.
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: dask-operator
