# DeepSeek-V4-Flash on one node with eight GPUs. The image needs a CUDA base.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../kubernetes]
patches:
  - patch: |
      apiVersion: v1
      kind: ConfigMap
      metadata: {name: baton}
      data:
        BATON_MODEL: deepseek-ai/DeepSeek-V4-Flash
        BATON_DEVICE: cuda
        BATON_TP: "4"
        BATON_CACHE_TOKENS: "4194304"
        BATON_DISK_CACHE_MB: "131072"
  # Over TCP rooms are staged, so each worker pins a copy of its KV cache, 31 GB here. Its volume holds
  # 160 GB of weights and the disk cache.
  - target: {kind: StatefulSet}
    patch: |
      - {op: replace, path: /spec/replicas, value: 1}
      - op: replace
        path: /spec/template/spec/containers/0/resources
        value:
          requests: {cpu: "8", memory: 64Gi}
          limits: {memory: 64Gi, nvidia.com/gpu: 4}
      - {op: replace, path: /spec/volumeClaimTemplates/0/spec/resources/requests/storage, value: 320Gi}
