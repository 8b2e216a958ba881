PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: setup run test test-engines lint bench docs

setup: .venv/.ready

# Set-up talks on stderr, so that `make -s run` writes only the model's text to stdout.
.venv/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) "pip>=25.1" >&2
	$(INSTALL) --editable ".[hf]" --group dev >&2
	touch $@

# The peers. llama-cpp-python compiles llama.cpp, which takes some minutes.
.venv/.peers-ready: .venv/.ready
	$(INSTALL) --group peers >&2
	touch $@

run: setup
	@$(BIN)/logitsieve generate --seed 7 $(ARGS)

test: setup
	$(BIN)/python -m pytest $(ARGS)

test-engines: .venv/.peers-ready
	LOGITSIEVE_LIVE=1 $(BIN)/python -m pytest tests/live $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.peers-ready
	@$(BIN)/python -m benchmarks $(ARGS)

# The generated parts of the manual.
docs: setup
	$(BIN)/python -m scripts.engine_table docs/engines.md
	$(BIN)/python -m scripts.cuts_picture docs/cuts.png
