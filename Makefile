PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
FLAGS ?=
PACKAGES := app engine kvcache metrics replay tokenization

.PHONY: run test lint format bench lock

# A demonstration: no network, a prefix cache, and pacing slow enough to see.
run: $(VENV)/.runtime
	$(BIN)/inference-sim serve demo --force-dummy-tokenizer --host 127.0.0.1 \
		--prefill-overhead 50ms --prefill-time-per-token 10ms --inter-token-latency 30ms \
		--zmq-endpoint tcp://127.0.0.1:5557 $(FLAGS)

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 3 $(FLAGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .
	$(BIN)/python -m app.settings.reference docs/settings.md

bench: $(VENV)/.runtime
	$(BIN)/python -m benchmarks.compare $(FLAGS)

# Needs uv. The lock file holds names and versions only.
lock:
	uv pip compile --quiet --universal --python-version 3.11 --extra dev --no-header --no-annotate \
		pyproject.toml --output-file constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	$(BIN)/python -m compileall -q $(PACKAGES)
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -q $(PACKAGES)
	touch $@ $(VENV)/.runtime
