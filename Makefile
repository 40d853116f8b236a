PYTHON ?= python3
VENV ?= .venv
SERVICES ?= .services
BIN := $(VENV)/bin
export WEED := $(abspath $(SERVICES))/bin/weed

.PHONY: install demo test models test-cluster check services bench bench-training bench-corpus reference

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/orchestrator run quickstart

test: install models
	$(BIN)/pytest -n 2 --dist loadfile -m 'not cluster'

models: install
	$(BIN)/python -m tests.support.hub

test-cluster: install services
	$(BIN)/pytest -m cluster

check: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

services: $(WEED)

$(WEED):
	@command -v micromamba >/dev/null || { echo "SeaweedFS is installed with micromamba, which is not on PATH"; exit 1; }
	micromamba create --yes --quiet --prefix $(abspath $(SERVICES)) --channel conda-forge seaweedfs=4.18

bench: bench-training bench-corpus

bench-training: install
	$(BIN)/python -m benchmarks.training
	$(BIN)/python -m benchmarks.startup
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.batches
	$(BIN)/python -m benchmarks.fine_tuning
	$(MAKE) services
	$(BIN)/python -m benchmarks.checkpoints

bench-corpus: install
	$(BIN)/python -m benchmarks.corpus --install
	$(BIN)/python -m benchmarks.corpus
	$(BIN)/python -m benchmarks.corpus_languages
	$(BIN)/python -m benchmarks.corpus_scaling
	$(BIN)/python -m benchmarks.extraction
	$(BIN)/python -m benchmarks.crawler

reference: install
	$(BIN)/python -m orchestrator.config.reference > docs/config-keys.md
