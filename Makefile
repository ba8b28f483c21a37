# Every target sets up what it needs in .venv. Only Python 3.11 or later and make must be there.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
REQUIREMENTS := setup.py constraints.txt reader/requirements.txt
JARS := .cache/flink

.PHONY: demo test test-install lint flink flink-jars bench

demo: .venv/installed
	$(BIN)/prebatch demo

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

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

bench: .venv/installed-dev .cache/peers/installed
	$(BIN)/python -m prebatch.native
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
# FFCV compiles against libopencv-dev and libturbojpeg0-dev. Where it fails, the results say that it is missing.
.cache/peers/installed: benchmarks/peer-requirements.txt
	rm -rf .cache/peers
	if command -v micromamba > /dev/null; then \
		micromamba create --yes --quiet --prefix "$(CURDIR)/.cache/peers" --override-channels --channel conda-forge \
			python=3.11 pip pytorch-cpu 'torchvision=*=cpu*'; \
	else $(PYTHON) -m venv .cache/peers; fi
	.cache/peers/bin/python -m pip install --quiet --requirement $<
	-.cache/peers/bin/python -m pip install --quiet --no-deps ffcv==1.0.2
	touch $@
