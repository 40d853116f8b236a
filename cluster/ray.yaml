# A Ray cluster that is already running. See docs/ray.md.
#   orchestrator submit CONFIG --cluster cluster/ray.yaml
# The token comes from RAY_AUTH_TOKEN or ~/.ray/auth_token, and the store's credentials from each node's environment.
kind: ray
address: http://127.0.0.1:8265   # the head's dashboard, here through `ssh -L 8265:localhost:8265 HEAD`
python: python                   # on the head
retries: 3                       # resumes a run that has lost its store or its machines

# gpus: 16                       # the cluster's GPUs, for `plan`. Training waits for those that start later
# gpu_model: H100
# env: {AWS_ENDPOINT_URL: "https://s3.example.org"}
# upload_limit: 1G               # smaller local inputs are copied into the store
# cluster_only: [/mnt/data]      # the nodes see this, and this machine need not
