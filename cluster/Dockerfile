# From the root of the checkout:
#   docker build -f cluster/Dockerfile -t orchestrator:cpu .
#   docker build -f cluster/Dockerfile -t orchestrator:cuda --build-arg DEVICE=cuda .
# Ray needs the very same Python on every node, so build both from one PYTHON.
ARG PYTHON=3.11.13
FROM python:${PYTHON}-slim-bookworm

# KubeRay's probes call wget. torch.compile and DeepSpeed's offload compile C++.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ wget \
    && rm -rf /var/lib/apt/lists/*

ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1 RAY_USAGE_STATS_ENABLED=0

# Into the system's Python, since KubeRay starts a login shell, which forgets a virtual environment's PATH.
# The default torch brings its own CUDA libraries, and the node supplies the driver.
ARG DEVICE=cpu
COPY constraints.txt /src/
RUN case "$DEVICE" in \
        cpu) pip install --constraint /src/constraints.txt --no-deps --index-url https://download.pytorch.org/whl/cpu torch ;; \
        cuda) pip install --constraint /src/constraints.txt torch ;; \
        *) echo "DEVICE should be cpu or cuda" >&2; exit 1 ;; \
    esac

COPY pyproject.toml README.md LICENSE /src/
COPY configs /src/configs
COPY orchestrator /src/orchestrator
RUN pip install --constraint /src/constraints.txt '/src[fasttext,generation]' && rm -rf /src

# A number, since Kubernetes can verify runAsNonRoot only from one.
RUN useradd --create-home --uid 1000 orchestrator
USER 1000
WORKDIR /home/orchestrator
CMD ["orchestrator", "--help"]
