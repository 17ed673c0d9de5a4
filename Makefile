# Each target makes the virtual environment that it needs. Choose the interpreter with PYTHON=python3.11.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
COVERAGE := COVERAGE_RCFILE=$(CURDIR)/ci/coveragerc $(BIN)/python -m coverage

.PHONY: demo test lint conformance bench docs clean

demo: $(VENV)/.demo  ## Run distilgpt2 sharded on MindSpore; pass flags with ARGS="--mesh tp=5"
	$(BIN)/hyper-parallel demo $(ARGS)

test: lint  ## Lint, then run the tests under the coverage gate
	$(BIN)/python -m compileall -q hyper_parallel tests/support  # or each rank may compile them anew
	$(COVERAGE) erase
	$(COVERAGE) run -m pytest -n 2 --dist loadgroup -q
	$(COVERAGE) combine -q
	$(COVERAGE) json -q -o .coverage.json
	$(BIN)/python ci/coverage_gate.py .coverage.json

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

conformance: $(VENV)/.dev  ## Compare all of PyTorch's OpInfo database with one device
	$(BIN)/python -m tests.conformance.opinfo

bench: $(VENV)/.dev  ## Measure against DTensor and hand-written code; ARGS="--write" updates docs/performance.md
	$(BIN)/python -m benchmarks $(ARGS)

docs: $(VENV)/.dev  ## Rewrite docs/ops.md from the op registry
	$(BIN)/python ci/ops_doc.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[demo]"
	touch $@

$(VENV)/.dev: pyproject.toml ci/constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c ci/constraints.txt -e ".[demo,plan,dev]"
	touch $@

clean:
	rm -rf $(VENV) .coverage* .mypy_cache .ruff_cache .pytest_cache .import_linter_cache *.egg-info
