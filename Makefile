PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# A sweep often waits on one process, so two test files run at a time.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: install demo test test-quick test-gpu test-scale bench bench-quick lint wheel

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Sweeper needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/sweeper run demo --out runs/demo

test: $(INSTALLED)
	$(PYTEST)

test-quick: $(INSTALLED)
	$(PYTEST) -m 'not slow'

test-gpu: $(INSTALLED)
	$(PYTEST) -m gpu

test-scale: $(INSTALLED)
	$(BIN)/pytest -m scale

bench: $(INSTALLED)
	$(BIN)/python -m perf.bench

bench-quick: $(INSTALLED)
	$(BIN)/python -m perf.bench --quick

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel: $(INSTALLED)
	rm -rf dist
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .
