# From the root of the checkout:
#   docker build -f cluster/Dockerfile -t orchestrator:cpu .
#   docker build -f cluster/Dockerfile -t orchestrator:cuda --build-arg DEVICE=cuda .
# Ray needs the very same Python on every node, so build both from one PYTHON.
ARG PYTHON=3.11.13
ARG DEVICE=cpu
FROM python:${PYTHON}-slim-bookworm AS base

# KubeRay's probes call wget. torch.compile and DeepSpeed's offload compile C++.
# Without the verbs library and its providers, NCCL passes InfiniBand and RoCE by and takes TCP.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ wget libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*

# Packages go into the system's Python, since KubeRay starts a login shell, which forgets a virtual environment's PATH.
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1 RAY_USAGE_STATS_ENABLED=0
COPY constraints.txt /src/

FROM base AS device-cpu
RUN pip install --constraint /src/constraints.txt --no-deps --index-url https://download.pytorch.org/whl/cpu torch

# The default torch brings its own CUDA libraries, and the node supplies the driver. enroot and NVIDIA's container runtime
# mount it where the first two variables ask for it. GKE mounts it in a folder that the loader does not know.
FROM base AS device-cuda
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
RUN pip install --constraint /src/constraints.txt torch

FROM device-${DEVICE}
COPY pyproject.toml README.md LICENSE /src/
COPY configs /src/configs
COPY orchestrator /src/orchestrator
RUN pip install --constraint /src/constraints.txt '/src[azure,fasttext,gcs,generation,wandb]' && rm -rf /src

# A number, since Kubernetes can verify runAsNonRoot only from one.
RUN useradd --create-home --uid 1000 orchestrator
USER 1000
WORKDIR /home/orchestrator
CMD ["orchestrator", "--help"]
