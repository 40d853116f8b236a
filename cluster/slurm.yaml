# A SLURM cluster. See docs/slurm.md. Submit on a login node:
#   orchestrator submit CONFIG --cluster cluster/slurm.yaml
# The jobs inherit your environment, so export the store's credentials there and write none here.
kind: slurm
# account: my-project

cpu:                      # the corpus, the tokenizer and the tokens
  partition: cpu
  nodes: 4                # whole machines, unless `cpus` is given
  time: "24:00:00"

gpu:                      # training and what follows. It waits for the CPU job
  partition: gpu
  nodes: 2
  gpus: 4                 # on each node, as are cpus and memory
  # gpu_type: a100
  cpus: 32
  memory: 240G
  time: "24:00:00"        # a longer run saves, requeues itself and resumes
  # options: [--constraint=ib]

save_seconds: 300         # how long before the time limit to save
# network_gbps: 200       # of each node, for `plan`
# interface: ib0          # for Ray, NCCL and gloo

# setup:                  # shell lines that run first
#   - module load cuda
# python: /home/me/venv/bin/python   # by default, the one that runs `submit`
# container: {runtime: apptainer, image: /home/me/orchestrator.sif, mounts: [/scratch]}
# env: {NCCL_DEBUG: WARN}
# options: [--qos=normal, --mail-type=FAIL]
