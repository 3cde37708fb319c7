PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
FLAGS ?=
PACKAGES := app engine kvcache metrics replay tokenization
INTEROP := .interop

.PHONY: run test stress soak interop lint format bench bench-engine-core lock

# A demonstration: no network, a prefix cache, and pacing slow enough to see.
run: $(VENV)/.runtime
	$(BIN)/inference-sim serve demo --force-dummy-tokenizer --host 127.0.0.1 \
		--prefill-overhead 50ms --prefill-time-per-token 10ms --inter-token-latency 30ms \
		--zmq-endpoint tcp://127.0.0.1:5557 $(FLAGS)

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 3 --ignore tests/interop --ignore tests/stress $(FLAGS)

# The slow tests: fuzzing, fits, faults and the largest requests. One at a time, since some watch the clock.
stress: $(VENV)/.dev $(INTEROP)/stress/.done
	PATH="$(CURDIR)/$(INTEROP)/stress/bin:$$PATH" $(BIN)/pytest tests/stress $(FLAGS)

soak: $(VENV)/.dev
	$(BIN)/python -m tests.stress.soak $(MINUTES)

# Tests against the real programs that talk to a vLLM. Needs Go and micromamba.
# llm-d-router asks for a recent Go; the installed one fetches it as a module.
interop: export GOTOOLCHAIN := go1.27.3
interop: export GOMODCACHE := $(CURDIR)/$(INTEROP)/go
# The router brings much of Kubernetes with it, which compiles sooner unoptimised.
interop: export GOFLAGS += -modcacherw -trimpath '-gcflags=all=-N -l -dwarf=false'
interop: needs-go needs-micromamba $(VENV)/.dev $(INTEROP)/conda/.done $(INTEROP)/interop/.done $(INTEROP)/vllm/vllm-rs
	cd tests/interop/router && go vet && "$$(go env GOROOT)/bin/gofmt" -d .
	PATH="$(abspath $(BIN)):$(CURDIR)/$(INTEROP)/conda/bin:$(CURDIR)/$(INTEROP)/interop/bin:$(CURDIR)/$(INTEROP)/vllm:$$PATH" \
		$(BIN)/pytest tests/interop $(FLAGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .
	$(BIN)/python -m app.settings.reference docs/settings.md

bench-engine-core: $(VENV)/.runtime $(INTEROP)/vllm/vllm-rs
	$(BIN)/python -m benchmarks.engine_core $(INTEROP)/vllm/vllm-rs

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

$(INTEROP)/conda/.done: tests/interop/conda.txt
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(@D)" --override-channels --channel conda-forge --file $<
	touch $@

# Of vLLM's official wheel, only the Rust frontend is kept.
$(INTEROP)/vllm/vllm-rs: | $(BIN)/python
	$(BIN)/pip download --quiet --no-deps --only-binary :all: --dest $(INTEROP) vllm==0.35.0
	$(BIN)/python -c 'import sys, zipfile; zipfile.ZipFile(sys.argv[1]).extract("vllm/vllm-rs", "$(INTEROP)")' \
		$(INTEROP)/vllm-*.whl
	rm $(INTEROP)/vllm-*.whl
	chmod +x $@

# These tools have dependencies that clash with ours, so each set has an environment of its own.
$(INTEROP)/interop/.done $(INTEROP)/stress/.done: $(INTEROP)/%/.done: tests/%/requirements.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	touch $@

needs-%:
	@command -v $* >/dev/null || { echo "make interop needs $* on the PATH" >&2; exit 1; }
