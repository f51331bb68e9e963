ifeq ($(OS),Windows_NT)
PYTHON ?= python
BIN := .venv/Scripts
else
PYTHON ?= python3
BIN := .venv/bin
endif

# A native Windows make has paths such as C:/pvit, and separates them by semicolons.
ifeq ($(filter /%,$(firstword $(CURDIR))),)
export PATH := $(CURDIR)/$(BIN);$(PATH)
else
export PATH := $(CURDIR)/$(BIN):$(PATH)
endif

.PHONY: run test lint

# The embedded example, from images to results/ and artifacts/bundle/.
run: .venv/.installed
	"$(BIN)/dvc" repro

test: .venv/.dev-installed
	"$(BIN)/pytest"

lint: .venv/.dev-installed
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	"$(BIN)/python" -m pip install --quiet --editable .
	echo done > $@

.venv/.dev-installed: .venv/.installed
	"$(BIN)/python" -m pip install --quiet --editable ".[dev]"
	echo done > $@
