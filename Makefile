PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Each core has a worker already, so more BLAS threads would only compete.
PYTEST = OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto

.PHONY: demo test test-all lint vignettes docs

demo: $(VENV)/.core
	$(BIN)/python vignettes/demo.py build/demo.png

test: $(VENV)/.dev
	$(PYTEST) -m "not slow"

test-all: $(VENV)/.dev
	$(PYTEST)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

vignettes: $(VENV)/.dev
	$(BIN)/python vignettes/rebuild.py

docs: $(VENV)/.docs
	$(BIN)/sphinx-build -q -W -c docs -d build/doctrees . build/site
	cp build/site/README.html build/site/index.html
	@echo "Open build/site/index.html"

$(VENV)/.core: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.dev: $(VENV)/.core
	$(BIN)/python -m pip install -q -e ".[dev]"
	touch $@

$(VENV)/.docs: $(VENV)/.core
	$(BIN)/python -m pip install -q -e ".[docs]"
	touch $@
