PYTHON ?= python3
DEVICE ?= cpu
BIN := .venv/bin
# Two processes of one thread each are faster than one process of two threads.
ONE_THREAD := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1
PYTEST := -m pytest --numprocesses 2 --dist loadfile
CORE_TESTS := core games inputs layers edits interactions directions discovery auditing interplay \
	trainable plans served storage reporting cli test_api.py test_docstrings.py test_theory.py

# The parts whose tests are fast, and the main tests of the others.
QUICK_TESTS := core inputs layers edits plans synthetic readers storage test_extending.py \
	test_imports.py test_theory.py games/test_dividends.py games/test_exact_fit.py \
	interactions/single/test_explain.py directions/test_tcav.py discovery/test_discover.py \
	auditing/test_privacy.py

.PHONY: demo test-quick test test-oldest lint docs bench

demo: .venv/.installed
	$(BIN)/conceptlens demo

test-quick: .venv/.installed-dev
	$(ONE_THREAD) $(BIN)/python $(PYTEST) $(addprefix tests/,$(QUICK_TESTS))

test: .venv/.installed-dev
	$(ONE_THREAD) $(BIN)/python $(PYTEST)

test-oldest: .venv-oldest/.installed
	$(ONE_THREAD) .venv-oldest/bin/python $(PYTEST) $(addprefix tests/,$(CORE_TESTS))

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

# Every required dependency is pinned to the lower bound that pyproject.toml gives it.
.venv-oldest/.installed: pyproject.toml
	$(PYTHON) -m venv --clear .venv-oldest
	sed -n '/^dependencies = /,/^]/s/ *"\(.*\)>=\(.*\)",/\1==\2/p' $< >.venv-oldest/bounds.txt
	.venv-oldest/bin/python -m pip install --quiet -r .venv-oldest/bounds.txt --editable ".[test]"
	touch $@
