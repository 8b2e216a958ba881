PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
APT_INSTALL := DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends
VLLM_INSTALL := $(subst $(BIN),.venv/vllm/bin,$(INSTALL)) --no-compile --no-warn-conflicts
VLLM_TESTS := tests/live/test_vllm_adapter.py

# The GPU targets install nothing: they need only torch, Triton, NumPy and pytest.
GPU_PYTHON := PYTHONPATH=src:$$PYTHONPATH $(firstword $(wildcard $(BIN)/python) $(PYTHON))
GPU_TESTS := tests/gpu $(addprefix tests/test_,bad_input.py cases.py profiles.py stages.py)

.PHONY: setup run test test-engines test-gpu lint bench bench-gpu docs

setup: .venv/.ready

# Set-up talks on stderr, so that `make -s run` writes only the model's text to stdout.
.venv/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) "pip>=25.1" >&2
	$(INSTALL) --editable ".[eval,gpu,play]" --group dev >&2
	touch $@

# The playground's tests use the Chromium on PATH. Without one, root gets Debian's, and anyone
# else Playwright's own.
.venv/.browser-ready: .venv/.ready
	command -v chromium \
	|| { [ "$$(id -u)" = 0 ] && apt-get update -qq && $(APT_INSTALL) chromium >/dev/null; } \
	|| $(BIN)/playwright install chromium
	touch $@

# The peers. llama-cpp-python compiles llama.cpp, which takes some minutes.
.venv/.peers-ready: .venv/.ready
	$(INSTALL) --group peers >&2
	touch $@

# vLLM pins other versions of packages, and most of what it asks for is for a GPU.
.venv/vllm/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv/vllm
	$(VLLM_INSTALL) "pip>=25.1" >&2
	$(VLLM_INSTALL) --editable ".[gpu]" --group vllm-on-cpu >&2
	$(VLLM_INSTALL) --no-deps vllm==0.35.0 >&2
	touch $@

run: setup
	@$(BIN)/logitsieve generate --seed 7 $(ARGS)

test: .venv/.browser-ready
	$(BIN)/python -m pytest --numprocesses 2 $(ARGS)

test-engines: .venv/.peers-ready .venv/vllm/.ready
	LOGITSIEVE_LIVE=1 $(BIN)/python -m pytest tests/live --ignore $(VLLM_TESTS) $(ARGS)
	.venv/vllm/bin/python -m pytest $(VLLM_TESTS) $(ARGS)

test-gpu:
	$(GPU_PYTHON) -c "import torch; assert torch.cuda.is_available(), 'torch finds no GPU'"
	$(GPU_PYTHON) -m pytest -k gpu $(GPU_TESTS) $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.peers-ready .venv/.browser-ready
	@$(BIN)/python -m benchmarks $(ARGS)

bench-gpu:
	@$(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

# The generated parts of the manual.
docs: .venv/.browser-ready
	$(BIN)/python -m scripts.engine_table docs/engines.md
	$(BIN)/python -m scripts.cuts_picture docs/cuts.png
	$(BIN)/python -m scripts.playground_picture docs/playground.png
