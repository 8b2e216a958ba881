PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: setup run test lint bench pictures

setup: .venv/.ready

# Set-up talks on stderr, so that `make -s run` writes only the model's text to stdout.
.venv/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) "pip>=25.1" >&2
	$(INSTALL) --editable ".[hf]" --group dev >&2
	touch $@

# The peers. llama-cpp-python compiles llama.cpp, which takes some minutes.
.venv/.bench-ready: .venv/.ready
	$(INSTALL) --group bench >&2
	touch $@

run: setup
	@$(BIN)/logitsieve generate --seed 7 $(ARGS)

test: setup
	$(BIN)/python -m pytest $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench-ready
	@$(BIN)/python -m benchmarks $(ARGS)

pictures: setup
	$(BIN)/python -m benchmarks.picture docs/cuts.png
