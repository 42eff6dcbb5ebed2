# Each target sets up what it needs, as in: make test PYTHON=python3.12 VENV=.venv312
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint docs notebooks

demo: $(VENV)/with-bqr
	$(BIN)/bqr demo

test: $(VENV)/with-test
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal

lint: $(VENV)/with-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/with-docs
	$(BIN)/sphinx-build --fail-on-warning --fresh-env --quiet docs site
	@echo "Open site/index.html"

notebooks: $(VENV)/with-notebooks
	$(BIN)/python notebooks/run.py $(NOTEBOOKS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/with-bqr: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/with-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@
