# A Kubernetes cluster with the KubeRay operator. See docs/kubernetes.md.
#   orchestrator submit CONFIG store=s3://BUCKET/PREFIX --cluster cluster/kubernetes.yaml
kind: kubernetes
# context: my-cluster
# namespace: training
image: registry.example.org/orchestrator:cpu   # built from cluster/Dockerfile

# The store's credentials: a Secret whose keys become environment variables, or a service account that has them.
secret: orchestrator-store
# service_account: trainer
# env: {AWS_ENDPOINT_URL: "https://s3.example.org"}

head:                     # runs the driver and nothing else, and never on a spot node
  cpus: 2
  memory: 8G

cpu:                      # the corpus, the tokenizer and the tokens. They go when training starts
  workers: 8
  cpus: 15                # for each pod, as is all that follows
  memory: 56G
  spot: true
  grace_seconds: 30

gpu:                      # they start when training does
  workers: 2
  gpus: 4
  cpus: 32
  memory: 240G
  shared_memory: 16G
  image: registry.example.org/orchestrator:cuda
  spot: false
  grace_seconds: 120      # for a checkpoint, when a pod is told to go
  # node_selector: {nvidia.com/gpu.product: NVIDIA-A100-SXM4-80GB}
  # resources: {rdma/hca: 1}   # InfiniBand, by your cluster's name for it
  # tolerations: [{key: dedicated, value: training, effect: NoSchedule}]

retries: 3                # each on a new Ray cluster, from the last checkpoint
keep_seconds: 60          # then the pods are deleted
# volumes: [{claim: datasets, path: /data}]
# cluster_only: [/data]
