PYTHON ?= python3
DEVICE ?= cpu
BIN := .venv/bin

.PHONY: demo test lint docs bench

demo: .venv/.installed
	$(BIN)/conceptlens demo

test: .venv/.installed-dev
	$(BIN)/python -m pytest

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.installed-dev
	mkdir -p build
	$(BIN)/typer conceptlens.cli utils docs --name conceptlens --output build/commands.md
	PATH="$(BIN):$$PATH" zensical build --strict --clean

bench: .venv/.installed-dev
	$(BIN)/python -m benchmarks --device $(DEVICE) $(ROWS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@ .venv/.installed
