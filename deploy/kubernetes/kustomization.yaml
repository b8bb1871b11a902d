apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [cluster.yaml, decode.yaml, prefill.yaml, router.yaml]
images:
  # Name the image that you built from the Containerfile.
  - {name: baton, newName: baton, newTag: 0.1.0}
