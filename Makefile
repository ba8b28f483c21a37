# Every target sets up what it needs in .venv. Only Python 3.11 or later and make must be there.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
REQUIREMENTS := setup.py constraints.txt reader/requirements.txt
JARS := .cache/flink
TORCH := .cache/torch
KERNELS := $(BIN)/python -m prebatch.native

.PHONY: demo check test test-cuts test-install test-native test-slurm test-torch torch lint flink flink-jars bench

demo: .venv/installed
	-$(KERNELS)
	$(BIN)/prebatch demo

# The quick tests: those that are not marked slow.
check: .venv/installed-dev
	-$(KERNELS)
	$(BIN)/pytest --numprocesses 2 --quick

test: .venv/installed-dev
	-$(KERNELS)
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder --durations 10

# Cuts and stalls each command at every request that it makes to a store. `make test` tries a sample.
test-cuts: .venv/installed-dev
	EVERY_CUT=1 $(BIN)/pytest tests/commits/test_cuts.py tests/commits/test_two_writers.py

# The C kernels under AddressSanitizer, and the reader without them.
test-native: .venv/installed-dev
	$(KERNELS)
	$(BIN)/python -m tests.native.sanitize
	PREBATCH_NATIVE=0 $(BIN)/pytest --numprocesses 2 tests/reader tests/format tests/ops

# Starts Slurm on loopback. It needs root, and Debian's munge, slurmctld, slurmd and slurm-client.
test-slurm: .venv/installed-dev
	-$(KERNELS)
	$(BIN)/pytest -m slurm tests/launch/test_slurm.py

test-torch: .venv/installed-dev torch
	-$(KERNELS)
	PYTHONPATH="$(CURDIR)" $(TORCH)/bin/python -m pytest tests/torch

torch: $(TORCH)/installed

test-install: .venv/installed-dev
	$(BIN)/pytest -m install

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# These two also need Java 17 and Maven.
flink: .venv/installed flink-jars
	$(BIN)/python -m runner_configs.flink_server $(JARS)

flink-jars: $(JARS)/fetched

bench: .venv/installed-dev .cache/peers/installed .cache/datatrove/installed
	$(KERNELS)
	$(BIN)/python -m benchmarks $(if $(PHOTOS),--photos "$(PHOTOS)") $(if $(ONLY),--only $(ONLY))

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: $(REQUIREMENTS) | $(BIN)/python
	@echo "Installing prebatch in .venv; the first time takes a few minutes."
	$(PIP) --editable .
	touch $@

.venv/installed-dev: $(REQUIREMENTS) | $(BIN)/python
	@echo "Installing prebatch and its test tools in .venv; the first time takes a few minutes."
	$(PIP) --editable ".[dev,hub]"
	touch $@ .venv/installed

$(JARS)/fetched: runner_configs/flink_server/pom.xml
	rm -rf $(JARS)
	mvn --batch-mode --quiet --file $< dependency:copy-dependencies -DincludeScope=runtime -DoutputDirectory="$(CURDIR)/$(JARS)"
	touch $@

# PyPI's PyTorch brings gigabytes of CUDA libraries, so conda-forge's CPU build is used where micromamba is there.
define torch_environment
	rm -rf $(1)
	if command -v micromamba > /dev/null; then \
		micromamba create --yes --quiet --prefix "$(CURDIR)/$(1)" --override-channels --channel conda-forge \
			python=3.11 pip pytorch-cpu $(2); \
	else $(PYTHON) -m venv $(1) && $(1)/bin/python -m pip install --quiet torch torchvision; fi
endef

# It also holds the trainers and the oracles: timm, torchvision, and transformers, which needs an older tokenizers than .venv has.
$(TORCH)/installed: reader/requirements.txt
	$(call torch_environment,$(TORCH),'torchvision=*=cpu*')
	$(TORCH)/bin/python -m pip install --quiet --constraint constraints.txt --requirement $< hypothesis psutil pytest
	$(TORCH)/bin/python -m pip install --quiet transformers==5.27.1 jinja2 accelerate lightning timm
	$(TORCH)/bin/python -m pip install --quiet --no-deps trl==1.21.0 # For the published chat templates in it.
	touch $@

# FFCV compiles against libopencv-dev and libturbojpeg0-dev. Where it fails, the results say that it is missing.
.cache/peers/installed: benchmarks/peer-requirements.txt
	$(call torch_environment,.cache/peers,'torchvision=*=cpu*')
	.cache/peers/bin/python -m pip install --quiet --requirement $<
	-.cache/peers/bin/python -m pip install --quiet --no-deps ffcv==1.0.2
	touch $@

# Apart from the other peers, so that its libraries cannot clash with theirs.
.cache/datatrove/installed:
	$(PYTHON) -m venv .cache/datatrove
	.cache/datatrove/bin/python -m pip install --quiet datatrove==0.10.1 spacy==3.8.21 orjson regex tokenizers 'xxhash<4'
	touch $@
