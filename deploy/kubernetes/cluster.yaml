# The secret `baton` must have BATON_API_KEY, BATON_ADMIN_KEY and BATON_CLUSTER_TOKEN.
apiVersion: v1
kind: ConfigMap
metadata: {name: baton}
data:
  BATON_MODEL: HuggingFaceTB/SmolLM2-135M-Instruct
  BATON_PREFILL_WORKERS: baton-prefill:30002
  BATON_DECODE_WORKERS: baton-decode:30003
  BATON_DISK_CACHE_MB: "4096"
  BATON_LOG_FORMAT: json
  # Pods do not see each other's processes, so they must not share memory.
  UCX_TLS: tcp
---
# Whoever can reach a worker can write its memory.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: baton-workers}
spec:
  podSelector:
    matchLabels: {app: baton, tier: worker}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: baton}
