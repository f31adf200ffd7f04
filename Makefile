PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Most tests wait on a server, so three at a time suit even two cores.
WORKERS ?= --numprocesses 3 --dist loadgroup

.PHONY: demo quick test lint test-extended test-compat test-gpu check-deploy bench soak runtime

demo: runtime  ## Answer the sample prompts with a private server
	$(BIN)/llm-client --local --input-prompts prompts/prompts.txt --results-file results.txt
	@cat results.txt

quick: lint  ## The checks, and the tests that need no server
	$(BIN)/pytest tests/unit $(ARGS)

test: lint runtime  ## The checks and the tests
	$(BIN)/pytest $(WORKERS) $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-extended: $(VENV)/.dev runtime  ## Slow tests, and outside programs as clients
	$(BIN)/pytest -m extended $(ARGS)

test-compat: $(VENV)/.dev runtime  ## Other releases of vLLM and NVIDIA's pins; one with ARGS="-k 26.10"
	$(BIN)/python -m tests.compat $(ARGS)

test-gpu: $(VENV)/.base  ## On a machine with a GPU: tests, a kill, a sleep and a race; writes results/gpu.md
	$(BIN)/python -m tests.gpu --check
	$(MAKE) $(VENV)/.bench runtime
	$(BIN)/python -m tests.gpu

check-deploy: $(VENV)/.dev runtime  ## Validate the compose file, the chart and the alert rules
	$(BIN)/python -m tests.deploy $(ARGS)

bench: $(VENV)/.bench runtime  ## Compare with other servers and libraries; ARGS runs a part of the first
	$(BIN)/python -m benchmarks.serving $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.tasks)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.repeated)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.door)

soak: $(VENV)/.bench runtime  ## Ten minutes of mixed load, bad input and kills
	$(BIN)/python -m benchmarks.soak $(ARGS)

runtime: $(VENV)/.base
	$(BIN)/llm-server --setup

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

$(VENV)/.base: EXTRAS :=
$(VENV)/.dev: EXTRAS := [dev]
$(VENV)/.bench: EXTRAS := [dev,bench]
$(VENV)/.base $(VENV)/.dev $(VENV)/.bench: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable '.$(EXTRAS)'
	@touch $@
