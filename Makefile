PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: help install run test check bench

help: ## List the targets
	@grep -E '^[a-z]+:.*##' Makefile | sed 's/:.*## /\t/'

install: .venv/installed ## Make .venv and install tropbench into it

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

run: install ## Train LeNet5 with a tropical top, attack it, and print the table
	$(BIN)/tropbench train model=lenet5 top=tropical
	$(BIN)/tropbench attack

test: install ## Run the tests
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

check: install ## Run ruff and mypy
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# adv-lib needs visdom, which builds only against an older setuptools.
bench: install ## Install the peers that benchmarks/ compares with
	$(BIN)/python -m pip install --quiet 'setuptools<80' wheel hatchling editables
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable '.[bench]'
