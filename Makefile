PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install quickstart test lint

install: $(INSTALLED)

# pip's own torch has GPU support wherever one is offered. It goes in first, so that nothing else chooses its version.
$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt torch
	$(BIN)/pip install -q -c constraints.txt -e ".[all]"
	touch $@

quickstart: $(INSTALLED)
	$(BIN)/vdlm train --output_dir runs/quickstart

test: $(INSTALLED)
	$(BIN)/pytest -n 2

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
