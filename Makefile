PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
APT_INSTALL := DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends
ENGINE_INSTALL = $(subst $(BIN),$(@D)/bin,$(INSTALL)) --no-compile --no-warn-conflicts
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist worksteal
VLLM_TESTS := tests/live/test_vllm_adapter.py
SGLANG_TESTS := $(addprefix tests/live/test_sglang_,adapter.py server.py)
vllm_VERSION := 0.36.0
sglang_VERSION := 1.0.1

llama-server_PACKAGE := llama.cpp=9222=cpu*
ollama_PACKAGE := ollama=0.24.0=cpu*
SERVERS := .venv/llama-server/.ready .venv/ollama/.ready
SERVER_TESTS := $(addprefix tests/live/test_,llama_server.py ollama.py probe.py)

# The GPU targets install nothing: they need only torch, Triton, NumPy and pytest.
GPU_PYTHON := PYTHONPATH=src:$$PYTHONPATH $(firstword $(wildcard $(BIN)/python) $(PYTHON))
GPU_TESTS := --ignore tests/backends/gpu/test_fuzz.py $(addprefix tests/,backends/gpu \
	backends/test_edge_cases.py core/test_errors.py settings/engines stages/test_feedback.py \
	stages/test_stages.py)

# The CPU backend's tests, which need no torch.
CPU_TESTS := tests/backends/cpu/test_backend.py tests/test_stream.py \
	tests/release/test_release.py::test_a_seed_gives_the_same_tokens
PROCESS_TESTS := tests/backends/cpu/test_process.py
OLDEST_PYTHON := 3.11
OLDEST_PACKAGES := numpy==2.0.0
NEWEST_PYTHON := 3.15

# An install builds the kernels, so it is done again when their source changes.
KERNEL_SOURCE := $(wildcard $(addprefix src/logitsieve/backends/cpu/,kernels/*.py build/*.py \
	constants.py layout.py structs.py targets.py))
PLATFORMS := linux-x86_64 linux-aarch64 win-amd64 macosx-arm64 macosx-x86_64

.PHONY: setup run test test-slow test-all test-arm test-versions test-servers test-engines \
	test-vllm test-sglang \
	test-gpu test-compiling test-windows test-old-cpu wheels lint bench bench-gpu docs docs-figures

setup: .venv/.ready
	@$(BIN)/logitsieve compile >/dev/null

# Set-up talks on stderr, so that `make -s run` writes only the model's text to stdout.
.venv/.pip-ready:
	$(PYTHON) -m venv .venv >&2
	$(INSTALL) "pip>=25.1" >&2
	touch $@

.venv/.run-ready: .venv/.pip-ready pyproject.toml constraints.txt $(KERNEL_SOURCE)
	$(INSTALL) --editable ".[hf]" >&2
	touch $@

.venv/.docs-ready: .venv/.pip-ready pyproject.toml constraints.txt
	$(INSTALL) --editable . --group docs >&2
	touch $@

.venv/.ready: .venv/.pip-ready pyproject.toml constraints.txt
	$(INSTALL) --editable ".[build,chat,eval,gpu,play,probe]" --group dev >&2
	touch $@ .venv/.run-ready .venv/.docs-ready

# The playground's tests use the Chromium on PATH. Without one, root gets Debian's, and anyone
# else Playwright's own. One test needs Firefox, and is skipped if there is none and no root.
.venv/.browser-ready: .venv/.ready
	command -v chromium \
	|| { [ "$$(id -u)" = 0 ] && apt-get update -qq && $(APT_INSTALL) chromium >/dev/null; } \
	|| $(BIN)/playwright install chromium
	command -v firefox-esr || command -v firefox \
	|| { [ "$$(id -u)" = 0 ] && apt-get update -qq && $(APT_INSTALL) firefox-esr >/dev/null; } \
	|| echo "no Firefox could be installed, so its test will be skipped" >&2
	touch $@

# The peers. llama-cpp-python compiles llama.cpp, which takes some minutes.
.venv/.peers-ready: .venv/.ready
	$(INSTALL) --group peers >&2
	touch $@

# These engines pin other versions of packages, and most of what they ask for is for a GPU.
.venv/vllm/.ready .venv/sglang/.ready: .venv/%/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(ENGINE_INSTALL) "pip>=25.1" >&2
	$(ENGINE_INSTALL) --editable ".[gpu]" --group $*-on-cpu >&2
	$(ENGINE_INSTALL) --no-deps $*==$($*_VERSION) >&2
	touch $@

# Each has its own folder: beside llama.cpp, Ollama loads the wrong ggml library and crashes.
$(SERVERS): .venv/%/.ready:
	conda=$$(command -v micromamba || command -v mamba || command -v conda) \
	|| { echo "error: this needs micromamba, mamba or conda on PATH" >&2; exit 1; }; \
	rm -rf $(@D) && "$$conda" create --quiet --yes --prefix "$$PWD/$(@D)" \
		--override-channels --channel conda-forge "$($*_PACKAGE)" >&2
	touch $@

.venv/.wheels-ready: .venv/.pip-ready pyproject.toml
	$(INSTALL) --group wheels >&2
	touch $@

.venv/wheels/%/.ready: .venv/.wheels-ready hatch_build.py $(shell find src -name '*.py')
	rm -rf $(@D)
	LOGITSIEVE_PLATFORM=$* $(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir $(@D) . >&2
	$(BIN)/python -m scripts.check_wheel $(@D)/*.whl
	touch $@

.venv/arm/.ready: .venv/wheels/linux-aarch64/.ready scripts/arm_python.sh
	scripts/arm_python.sh .venv/arm $(BIN)/python $(<D)/*.whl --group cpu-tests >&2
	touch $@

.venv/windows/.ready: .venv/wheels/win-amd64/.ready scripts/windows_python.sh
	scripts/windows_python.sh .venv/windows $(BIN)/python $(<D)/*.whl --group cpu-tests >&2
	touch $@

.venv/OLDEST/.ready .venv/NEWEST/.ready: .venv/%/.ready: pyproject.toml $(KERNEL_SOURCE)
	scripts/make_venv.sh $($*_PYTHON) $(@D) >&2
	$(@D)/bin/python -m pip install --quiet "pip>=25.1" >&2
	$(@D)/bin/python -m pip install --quiet --editable . --group cpu-tests $($*_PACKAGES) >&2
	touch $@

run: .venv/.run-ready
	@$(BIN)/logitsieve generate --seed 7 $(ARGS)

# All but the slow tests. It has a sample of each slow kind.
test: .venv/.browser-ready setup
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: .venv/.browser-ready setup
	$(PYTEST) -m slow $(ARGS)

test-all: .venv/.browser-ready setup
	$(PYTEST) $(ARGS)

wheels: $(PLATFORMS:%=.venv/wheels/%/.ready)
	mkdir -p dist && cp .venv/wheels/*/*.whl dist

# The Windows wheel, under Debian's Wine.
test-windows: .venv/windows/.ready
	.venv/windows/bin/python -m pytest -p no:cacheprovider $(CPU_TESTS) $(ARGS)

# Older processors, emulated by qemu-user.
test-old-cpu: setup
	command -v qemu-x86_64 || { apt-get update -qq && $(APT_INSTALL) qemu-user >/dev/null; }
	$(PYTEST) tests/backends/cpu/test_levels.py $(ARGS)

# The aarch64 wheel, emulated by Debian's qemu-user.
test-arm: .venv/arm/.ready
	.venv/arm/bin/python -m pytest --numprocesses 2 $(CPU_TESTS) $(ARGS)

test-versions: .venv/OLDEST/.ready .venv/NEWEST/.ready
	.venv/OLDEST/bin/python -m pytest --numprocesses 2 $(CPU_TESTS) $(PROCESS_TESTS) $(ARGS)
	.venv/NEWEST/bin/python -m pytest --numprocesses 2 $(CPU_TESTS) $(PROCESS_TESTS) $(ARGS)

test-servers: $(SERVERS) setup
	LOGITSIEVE_LIVE=1 $(BIN)/python -m pytest $(SERVER_TESTS) $(ARGS)

test-vllm: .venv/vllm/.ready
	.venv/vllm/bin/python -m pytest $(VLLM_TESTS) $(ARGS)

test-sglang: .venv/sglang/.ready
	.venv/sglang/bin/python -m pytest $(SGLANG_TESTS) $(ARGS)

test-engines: test-servers test-vllm test-sglang .venv/.peers-ready
	LOGITSIEVE_LIVE=1 $(BIN)/python -m pytest tests/live \
		$(addprefix --ignore ,$(SERVER_TESTS) $(VLLM_TESTS) $(SGLANG_TESTS)) $(ARGS)

test-gpu:
	$(GPU_PYTHON) -c "import torch; assert torch.cuda.is_available(), 'torch finds no GPU'"
	$(GPU_PYTHON) -m pytest -k gpu $(GPU_TESTS) $(ARGS)

# Every type of logits for both generations of card, with our Triton and with vLLM's. It needs no GPU.
test-compiling: .venv/.ready .venv/vllm/.ready
	LOGITSIEVE_EVERY_FORM=1 $(BIN)/python -m pytest -n 2 tests/backends/gpu/test_compiling.py $(ARGS)
	LOGITSIEVE_EVERY_FORM=1 .venv/vllm/bin/python -m pytest tests/backends/gpu/test_compiling.py $(ARGS)

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup .venv/.peers-ready .venv/.browser-ready .venv/llama-server/.ready
	@$(BIN)/python -m benchmarks $(ARGS)

bench-gpu:
	@$(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

# The manual as a site, in site/. The variable hides the theme's notice about MkDocs 2.
docs: .venv/.docs-ready
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict $(ARGS)

# The generated tables and pictures that are kept in docs/.
docs-figures: .venv/.browser-ready
	$(BIN)/python -m scripts.engine_table docs/engines.md
	$(BIN)/python -m scripts.cuts_picture docs/cuts.png
	$(BIN)/python -m scripts.playground_picture docs/playground.png
