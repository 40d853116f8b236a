PYTHON ?= python3
VENV ?= .venv
SERVICES ?= .services
BIN := $(VENV)/bin
export SERVICES_BIN := $(abspath $(SERVICES))/bin
AZURITE := $(abspath $(SERVICES))/azurite
CONDA_PACKAGES := seaweedfs=4.18 etcd=3.4 kubernetes-server=1.34 kubernetes-client=1.34
DEBIAN_PACKAGES := bindfs slurm-wlm munge iproute2 chromium buildah mmdebstrap wget

.PHONY: install demo test test-slow models test-cluster test-chaos test-gpu check services image debian-packages bench bench-training bench-corpus reference

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	@# On all cores, where pip would use one. Some packages ship files that are not meant to compile.
	$(BIN)/python -W ignore -m compileall -qq -j 0 -x '/(tests|test|testing)/.*test_' $(VENV)/lib orchestrator || true
	touch $@

demo: install
	$(BIN)/orchestrator run quickstart

test: install models
	$(BIN)/pytest -n 2 --dist loadfile -m 'not cluster and not slow'

test-slow: install models
	$(BIN)/pytest -n 2 --dist loadfile -m 'slow and not cluster'

models: install
	$(BIN)/python -m tests.support.hub

test-cluster: install services image
	$(BIN)/pytest -n 2 --dist loadfile -m cluster

test-chaos: install services
	CHAOS_FAULTS=1000 $(BIN)/pytest -s tests/cluster/test_chaos.py

# Without a GPU, the same at a small size on CPUs.
test-gpu: install
	$(BIN)/pytest -n 4 -m gpu
	$(BIN)/orchestrator doctor --gpu

check: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs only. Each test starts what it needs, in a network of its own.
services: $(SERVICES_BIN)/kube-apiserver $(AZURITE)/bin/azurite-blob debian-packages

$(SERVICES_BIN)/kube-apiserver:
	@command -v micromamba >/dev/null || { echo "The services are installed with micromamba, which is not on PATH"; exit 1; }
	micromamba $(if $(wildcard $(SERVICES)/conda-meta),install,create) --yes --quiet --prefix $(abspath $(SERVICES)) \
		--override-channels --channel conda-forge $(CONDA_PACKAGES)

# Microsoft's emulator of Azure Storage, with a Node.js of its own.
$(AZURITE)/bin/azurite-blob: | $(SERVICES_BIN)/kube-apiserver
	micromamba create --yes --quiet --prefix $(AZURITE) --override-channels --channel conda-forge nodejs=22
	PATH=$(AZURITE)/bin:$$PATH npm install --silent --global --ignore-scripts --prefix $(AZURITE) azurite@3.37.0

image: $(SERVICES)/image/built

$(SERVICES)/image/built: cluster/Dockerfile tests/cluster/image.py $(VENV)/.installed \
		$(shell find orchestrator configs -type f ! -path '*/__pycache__/*') | $(SERVICES_BIN)/kube-apiserver debian-packages
	$(BIN)/python -m tests.cluster.image

debian-packages:
	@if ! dpkg --status $(DEBIAN_PACKAGES) >/dev/null 2>&1; then \
		[ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null || { echo "Without root and apt-get, the tests that need $(DEBIAN_PACKAGES) may be skipped"; exit 0; }; \
		apt-get update --quiet=2 && DEBIAN_FRONTEND=noninteractive apt-get install --yes --quiet=2 --no-install-recommends $(DEBIAN_PACKAGES); \
	fi

bench: bench-training bench-corpus

bench-training: install
	$(BIN)/python -m benchmarks.cost_to_quality
	$(BIN)/python -m benchmarks.ablations
	$(BIN)/python -m benchmarks.transfer
	$(BIN)/python -m benchmarks.adaptation
	$(BIN)/python -m benchmarks.training
	$(BIN)/python -m benchmarks.startup
	$(BIN)/python -m benchmarks.planning
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.memory --logits
	$(BIN)/python -m benchmarks.batches
	$(BIN)/python -m benchmarks.fine_tuning
	$(BIN)/python -m benchmarks.embeddings
	$(BIN)/python -m benchmarks.predicting
	$(BIN)/python -m benchmarks.predicting --memory
	$(BIN)/python -m benchmarks.predicting --model dslim/bert-base-NER --documents 2000
	$(BIN)/python -m benchmarks.effects
	$(MAKE) $(SERVICES_BIN)/kube-apiserver
	$(BIN)/python -m benchmarks.checkpoints

bench-corpus: install
	$(BIN)/python -m benchmarks.corpus --install
	$(BIN)/python -m benchmarks.corpus
	$(BIN)/python -m benchmarks.corpus_languages
	$(BIN)/python -m benchmarks.corpus_detectors
	$(BIN)/python -m benchmarks.corpus_scaling
	$(BIN)/python -m benchmarks.corpus_growth
	for kind in files shards resume; do $(BIN)/python -m benchmarks.corpus_driver $$kind || exit; done
	$(BIN)/python -m benchmarks.extraction
	$(BIN)/python -m benchmarks.encoding
	$(BIN)/python -m benchmarks.crawler

reference: install
	$(BIN)/orchestrator reference > docs/config-keys.md
	$(BIN)/orchestrator reference --json > docs/config.schema.json
