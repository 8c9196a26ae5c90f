PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-targets lint node-tests real-models

demo: $(VENV)/.installed
	$(BIN)/onnx-preflight rewrite models/streaming_encoder.onnxtxt -o build/streaming_encoder.onnx

test: lint
	$(BIN)/pytest -q -n 2

test-targets: $(VENV)/.installed-dev $(VENV)/.installed-openvino $(VENV)/.installed-tract $(VENV)/.installed-mnn
	$(BIN)/pytest -q -n 2 tests/targets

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
