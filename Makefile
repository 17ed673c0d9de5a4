# Each target makes the virtual environment that it needs. Choose the interpreter with PYTHON=python3.11.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
COVERAGE := COVERAGE_RCFILE=$(CURDIR)/ci/coveragerc $(BIN)/python -m coverage

# The ends of the supported range. To use environments that you have, set TORCH_VENVS="path/to/one path/to/other".
TORCH_VENVS ?= .venv-torch-2.11 .venv-torch-2.14
TORCH_TESTS := tests/frameworks/torch tests/frameworks/test_*.py tests/capture tests/hf tests/training tests/ops \
	tests/tensor tests/dispatch tests/search tests/tools tests/cli/test_plan*.py tests/test_release.py \
	tests/transport/test_torch_distributed.py tests/test_device_suite.py

.PHONY: demo test test-versions lint conformance bench docs clean

demo: $(VENV)/.demo  ## Run distilgpt2 sharded on MindSpore; pass flags with ARGS="--mesh tp=5"
	$(BIN)/hyper-parallel demo $(ARGS)

test: lint  ## Lint, then run the tests under the coverage gate
	$(BIN)/python -m compileall -q hyper_parallel tests/support  # or each rank may compile them anew
	$(COVERAGE) erase
	$(COVERAGE) run -m pytest -n 2 --dist loadgroup --no-loadscope-reorder -q  # or the few slowest tests come last
	$(COVERAGE) combine -q
	$(COVERAGE) json -q -o .coverage.json
	$(BIN)/python ci/coverage_gate.py .coverage.json

test-versions: | $(TORCH_VENVS)  ## Run the PyTorch tests on the oldest and the newest supported release
	for venv in $(TORCH_VENVS); do \
		PYTHONPATH=$(CURDIR) $$venv/bin/python -m pytest -q --without-mindspore -k "not mindspore and not numpy" \
			$(TORCH_TESTS) || exit; \
	done

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

conformance: $(VENV)/.dev  ## Compare all of PyTorch's OpInfo database, and the language models of transformers, with one device
	$(BIN)/python -m tests.conformance.opinfo
	$(BIN)/python -m tests.conformance.causal_lms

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
	$(BIN)/python -m pip install -q -c ci/constraints.txt -e ".[demo,hf,dev]"
	touch $@

.venv-torch-2.11: OLDEST := transformers==5.17.0 accelerate==1.16.0 peft==0.22.0
.venv-torch-%:
	$(PYTHON) -m venv $@
	$@/bin/python -m pip install -q "torch==$*.*" $(OLDEST) -e ".[hf,mpi,dev]" || { rm -rf $@; exit 1; }

clean:
	rm -rf $(VENV) .venv-torch-* .coverage* .mypy_cache .ruff_cache .pytest_cache .import_linter_cache *.egg-info
