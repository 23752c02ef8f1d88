apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: memprofd
resources:
  - namespace.yaml
  - daemonset.yaml
  - networkpolicy.yaml
# The ConfigMap's name ends with a hash of the file, so a change replaces the pods.
configMapGenerator:
  - name: memprofd
    files: [memprofd.toml]
