PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: run test lint

# The embedded example, from images to results/ and artifacts/bundle/.
run: .venv/.installed
	.venv/bin/dvc repro

test: .venv/.dev-installed
	.venv/bin/pytest

lint: .venv/.dev-installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --editable .
	touch $@

.venv/.dev-installed: .venv/.installed
	.venv/bin/python -m pip install --quiet --editable ".[dev]"
	touch $@
