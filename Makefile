# Each target sets up what it needs.
#   PYTHON           the interpreter for new environments: 3.10 or newer
#   TORCH_PIP_FLAGS  extra pip flags for torch alone, such as the --index-url of PyTorch's CPU builds
#   ARGS             passed on to pytest or to the benchmarks
PYTHON ?= python3
TORCH_PIP_FLAGS ?=
ARGS ?=

DEV := .venv
DEMO := .venv-demo

.PHONY: demo test lint bench setup

demo: $(DEMO)/.installed
	$(DEMO)/bin/shardwright export examples/tiny-run build/demo --force
	@ls -l build/demo

test: setup
	$(DEV)/bin/python -m pytest -n 2 $(ARGS)

lint: setup
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy src
	$(DEV)/bin/lint-imports

bench: setup
	$(DEV)/bin/python -m benchmarks $(ARGS)

setup: $(DEV)/.installed

$(DEMO)/.installed: pyproject.toml
	test -x $(DEMO)/bin/pip || $(PYTHON) -m venv $(DEMO)
	$(DEMO)/bin/python -m pip install --quiet --editable .
	touch $@

$(DEV)/.installed: pyproject.toml requirements-dev.txt
	test -x $(DEV)/bin/pip || $(PYTHON) -m venv $(DEV)
	$(DEV)/bin/python -m pip install --quiet $(TORCH_PIP_FLAGS) $(shell grep '^torch==' requirements-dev.txt)
	$(DEV)/bin/python -m pip install --quiet --requirement requirements-dev.txt --editable .
	touch $@
