# Each target sets up what it needs, as in: make test PYTHON=python3.12 VENV=.venv312
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# A new release of a dependency cannot break these targets: they install the pinned versions.
INSTALL = PIP_CONSTRAINT=constraints.txt PIP_BUILD_CONSTRAINT=constraints.txt $(BIN)/pip install --quiet
UPGRADE ?= --upgrade

.PHONY: demo test lint docs notebooks lock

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

# Pins every extra at its newest versions. With UPGRADE= it keeps the pins that still fit.
lock: | $(BIN)/pip
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip compile pyproject.toml --all-extras --group build --universal $(UPGRADE) \
		--python-version 3.11 --no-annotate --custom-compile-command "make lock" \
		--quiet --output-file constraints.txt

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/with-bqr: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

$(VENV)/with-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable ".[$*]"
	@touch $@
