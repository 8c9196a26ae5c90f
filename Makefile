PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
APT := $(if $(filter 0,$(shell id -u)),,sudo) apt-get -q

.PHONY: demo test test-targets browser old-runtimes lint node-tests real-models

demo: $(VENV)/.installed
	$(BIN)/onnx-preflight rewrite models/streaming_encoder.onnxtxt -o build/streaming_encoder.onnx

test: lint
	$(BIN)/pytest -q -n 2

test-targets: $(VENV)/.installed-dev $(VENV)/.installed-openvino $(VENV)/.installed-tract $(VENV)/.installed-mnn browser old-runtimes
	$(BIN)/pytest -q -n 2 tests/targets

browser:
	command -v npm || ($(APT) update && $(APT) install -y nodejs npm)
	command -v chromium || command -v chromium-browser || command -v google-chrome \
		|| ($(APT) update && $(APT) install -y chromium)
	test -d node_modules/onnxruntime-web \
		|| npm install --prefix . --no-save --no-package-lock --ignore-scripts --no-audit --no-fund onnxruntime-web

old-runtimes: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/old_runtimes.py 1.16 1.20

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

node-tests: $(VENV)/.installed
	$(BIN)/python benchmarks/node_cases.py

real-models: $(VENV)/.installed-bench
	$(BIN)/python benchmarks/rewrite_real.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
