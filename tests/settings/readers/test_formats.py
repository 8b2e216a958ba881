"""The same two settings, in each of the ways that people give them."""

import json

import pytest

import logitsieve as ls

BOTH = {"temperature": 0.5, "top_k": 7}
FLAGS, BODY = "--temp 0.5 --top-k 7", '{"temperature": 0.5, "top_k": 7}'
IMAGE = "ghcr.io/ggml-org/llama.cpp:server-cuda"
CHAT = '{"model": "m", "messages": [{"role": "user", "content": "top_k = 3?"}], ' + BODY[1:]

LLAMA_CPP = [
    # The environment.
    "export LLAMA_ARG_TOP_K=7\nllama-server --temp 0.5",
    "export A=1 LLAMA_ARG_TOP_K='7' && llama-server --temp 0.5",
    "LLAMA_ARG_TOP_K=7 LLAMA_ARG_TEMPERATURE=2 llama-server --temp 0.5",
    "env -u X LLAMA_ARG_TOP_K=7 nohup llama-server --temp 0.5 > log.txt 2>&1 &",
    "export LLAMA_ARG_MIN_P=1\nunset LLAMA_ARG_MIN_P\nllama-server " + FLAGS,
    '# The server\nLLAMA_ARG_TOP_K=7 # seven\nLLAMA_ARG_TEMPERATURE="0.5"\nLLAMA_ARG_PORT=$PORT',
    '@echo off\nset LLAMA_ARG_TOP_K=7\nset "T=--temp 0.5"\nllama-server.exe %T%\npause',
    '$env:LLAMA_ARG_TOP_K = "7"\n$t = 0.5\n.\\llama-server.exe --temp $t',
    "sbatch --export=LLAMA_ARG_TOP_K=7 --wrap 'llama-server --temp 0.5'",
    # Variables.
    'T=0.5\nK="--top-k 7"\nARGS="--temp $T"\nARGS+=" $K"\nexec "$HOME/bin/llama-server" $ARGS',
    'ARGS=(\n  -m "$MODEL"  # big\n  --temp 0.5\n)\nARGS+=(--top-k 7)\nllama-server "${ARGS[@]}"',
    "set -euo pipefail\nT=0.5\nEXTRA=\nllama-server --temp ${T:-1} --top-k 7 $EXTRA -c ${C:-8}",
    "source .venv/bin/activate\nif [ ! -f m ]; then\n  exit 1\nfi\nllama-server " + FLAGS,
    "UNUSED='--min-p 1'\nllama-server -m $MODEL -t $(nproc) -p \"$(cat p)\" -s $RANDOM " + FLAGS,
    "llama-server -m <model> \\\n  --temp 0.5 `# warm` \\\n  --top-k 7",
    # Launchers.
    f'start "llama-server" cmd /k "llama-server.exe -m a.gguf {FLAGS}"',
    f'start "llama-server" cmd /k llama-server.exe {FLAGS}',
    f'start "llama-server on 8080" /min llama-server.exe {FLAGS}',
    f'start /min "ollama" /D "C:\\llama-server" cmd /c "cd bin && llama-server.exe {FLAGS}"',
    f'start "" "C:\\My tools\\llama-server.exe" {FLAGS}',
    f'start "llama-server" cmd /k ""C:\\My tools\\llama-server.exe" {FLAGS}"',
    f'tmux new -s llama-server -d "llama-server {FLAGS}"',
    f"screen -S llama-server -d -m llama-server {FLAGS}",
    f"systemd-run --unit llama-server --user llama-server {FLAGS}",
    f"sudo -u me taskset -c 0-7 numactl --interleave=all /opt/llama-server {FLAGS}",
    f"tmux new -d -s llama-server 'llama-server {FLAGS}'",
    f"screen -dmS llama-server llama-server {FLAGS}",
    f"ssh box \"bash -lc 'cd /x && ./llama-server {FLAGS}'\"",
    f"(venv) me@box:~/x$ llama-server {FLAGS}\nbuild: 9222 (abc)\nmain: loading model",
    f"root@box:/app# ./llama-server -fa -fmoe --no-webui --spec-draft-n-max 4 {FLAGS}",
    f"git clone x && cd llama.cpp\ncmake --build build --target llama-server\nllama-server {FLAGS}",
    f"llama-server {FLAGS} &\nsleep 5\ncurl -s localhost:8080/health",
    f"docker run -d --name llama-server --gpus=all -v $PWD:/m -p80:80 {IMAGE} {FLAGS}",
    f"export LLAMA_ARG_TOP_K=7\npodman run -e LLAMA_ARG_TOP_K --env=A=1 {IMAGE} --temp 0.5",
    f"docker run --entrypoint /app/llama-server mine:1 {FLAGS}",
    f"docker run ghcr.io/ggml-org/llama.cpp:full --server {FLAGS}",
    "docker run -e K=7 mine sh -c 'llama-server --temp 0.5 --top-k $K'",
    f"Note: this is what I run\nllama-server {FLAGS}",
    f"Command: llama-server {FLAGS}",
    # Units and deployments.
    '[Unit]\nDescription=At temperature 3\n[Service]\nEnvironment="LLAMA_ARG_TOP_K=7" T=0.5\n'
    "ExecStart=/usr/bin/llama-server \\\n  # warm\n  --temp ${T}\nRestart=always\n",
    f"services:\n  ui:\n    image: open-webui\n  llm:\n    image: {IMAGE}\n    command: >\n"
    "      -m ${MODEL}\n      --temp 0.5\n    environment:\n      LLAMA_ARG_TOP_K: 7\n",
    f"x-base: &base\n  image: {IMAGE}\n  environment: [LLAMA_ARG_TOP_K=7]\nservices:\n  llm:\n"
    "    <<: *base\n    command: [--temp, 0.5]\n    volumes: [./presets:/presets]",
    "services:\n  llm:\n    build: .\n    environment: [K=7]\n"
    "    entrypoint: sh -c 'llama-server --temp 0.5 --top-k $$K'",
    "kind: Service\nspec:\n  ports: [{port: 80}]\n---\nkind: Deployment\nspec:\n  template:\n"
    f"    spec:\n      containers:\n      - name: llm\n        image: {IMAGE}\n"
    "        args: [--temp, $(T)]\n        env:\n        - {name: T, value: '0.5'}\n"
    "        - {name: LLAMA_ARG_TOP_K, value: '7'}",
    json.dumps({"services": {"llm": {"image": IMAGE, "command": FLAGS.split()}}}),
    "models:\n  a:\n    cmd: |\n      llama-server --port ${PORT}\n      # warm\n"
    "      --temp ${t}\n      --top-k 7\n    macros: {t: 0.5}\n    ttl: 60",
    "version = 1\n\n[*]\ntemp = 2 ; hot\nLLAMA_ARG_TOP_K = 7\njinja = true\n\n[org/a:Q4]\n"
    "c = 4096\ntemp = 0.5\nload-on-startup = true",
    "models:\n  a:\n    cmd: |\n      llama-server --temp 0.5 # warm\n      --top-k 7",
    # Requests.
    f"llama-server --top-k 7\n```json\n{BODY}\n```",
    "llama-server --top-k 7\n\nclient.chat.completions.create(messages=m, temperature=0.5)",
    f"curl localhost:8080/completion -d '{BODY}'",
    'llama-server --temp 2 --top-k 7 &\ncurl $URL -H "Authorization: $KEY" '
    '--data-raw "{\\"prompt\\": \\"$P\\", \\"max_tokens\\": $N, \\"temperature\\": 0.5}" | jq .',
    f"curl http://h/completion -d @- <<'EOF'\n{BODY}\nEOF",
    f'import requests\nbody = {BODY}\nrequests.post(f"{{host}}/completion", json=body)',
    "$ curl localhost:8080/props\n" + json.dumps({"default_generation_settings": BOTH}),
    "data: " + json.dumps({"content": "it's top_k: 3", "generation_settings": BOTH}),
    json.dumps([{"id": 0, "is_processing": False, "params": BOTH}, {"is_processing": False}]),
]
VLLM = [
    "model: m\noverride-generation-config:\n  temperature: 0.5\n  top_k: 7\nenforce-eager: true",
    """max_model_len: 9\noverride_generation_config: '{"temperature": 0.5, "top_k": 7}'""",
    f"vllm serve $MODEL --max-model-len $LEN -tp 2 --override-generation-config '{BODY}'",
    f"CUDA_VISIBLE_DEVICES=0 uv run --with vllm vllm serve m --override_generation_config='{BODY}'",
    "python3 -m vllm.entrypoints.openai.api_server --model m --enforce-eager "
    "--override-generation-config.temperature 0.5 --override-generation-config.top_k=7",
    f"pip install -U vllm\nvllm serve m\ncurl localhost:8000/v1/chat/completions -sd '{CHAT}'",
    "services:\n  a:\n    image: vllm/vllm-openai\n    command: >\n"
    f"      m --override-generation-config '{BODY}'",
    "SamplingParams(temperature=0.5, top_k=7, max_tokens=limit)",
    "from vllm import LLM, SamplingParams\nT = 0.5\nmore = dict(top_k=7)\nllm = LLM(model=name)\n"
    "params = SamplingParams(temperature=T, **more)\nfor out in llm.generate(prompts, params):\n"
    "    print(out)",
    "INFO 12-01 [logger.py:41] Received request a: prompt: 'x', params: SamplingParams(n=1, "
    "temperature=0.5, top_k=7, output_kind=<Kind.DELTA: 1>, extra_args=None), lora_request: None.",
    "client.chat.completions.create(\n    model=m,\n    messages=history,\n    temperature=0.5,\n"
    "    extra_body={'top_k': 7},\n)",
    ">>> await client.completions.create(prompt=p, temperature=.5, extra_body=dict(top_k=7))",
    "payload = {\n    'model': MODEL,  # big\n    'temperature': 0.5,\n    'top_k': 7,\n}",
    '{"model": "m", "stream": False, "temperature": 0.5, "top_k": 7,}',
]
OLLAMA = [
    'stop      "top_k 3"\ntemperature     0.5\ntop_k      7',
    "$ ollama show m\n  Model\n    architecture    llama\n    parameters  135M\n\n  Parameters\n"
    "    top_k          7\n    temperature    0.5\n\n  System\n    Use top_k 3, it's best.\n\n"
    "  License\n    Parameters\n    min_p    1",
    "ollama show --modelfile m\n# Modelfile\nFROM a\nPARAMETER top_k 7\nPARAMETER temperature .5",
    "ollama run m\n>>> /set parameter temperature 0.5\nSet parameter 'temperature' to '0.5'\n"
    ">>> /set parameter top_k 7",
    "Model defined parameters:\ntop_k       7\ntemperature     2\n\nUser defined parameters:\n"
    "temperature     0.5",
    json.dumps({"parameters": "top_k      7\ntemperature    0.5", "license": "min_p: 1"}),
    'curl localhost:11434/api/chat -d \'{"model": "m", "min_p": 1, "options": ' + BODY + "}'",
    f"ollama.chat(model='m', messages=history, options={BODY})",
    "User defined parameters:\ntemperature    0.5\nModel defined parameters:\ntop_k     7\n"
    "temperature    0",
    f"requests.request('POST', url=HOST + '/api/chat', json={{'min_p': 1, 'options': {BODY}}})",
    "cat > Modelfile <<EOF\nFROM m\nPARAMETER top_k 7\nPARAMETER temperature 0.5\nEOF\n"
    "ollama create mine -f Modelfile",
]
OTHERS = [
    ("sglang", f"sglang serve --sampling-backend pytorch --preferred-sampling-params '{BODY}'"),
    ("sglang", f"curl h:30000/generate -d '{{\"text\": \"x\", \"sampling_params\": {BODY}}}'"),
    ("koboldcpp", f"curl localhost:5001/api/v1/generate -d '{BODY}'"),
    ("koboldcpp", 'Input: {"max_context_length": 99, "max_length": 9, ' + BODY[1:]),
    ("koboldcpp", f"python koboldcpp.py --model a.gguf\ncurl h/v1/chat/completions -d '{CHAT}'"),
    ("llama-cpp-python", "llm = Llama(path)\nllm('Hi', temperature=0.5, top_k=7)"),
    (
        "transformers",
        "inputs = tokenizer(text, return_tensors='pt').to(model.device)\n"
        "config = GenerationConfig(max_new_tokens=9, top_k=7)\n"
        "model.generate(**inputs, generation_config=config, temperature=0.5, eos_token_id=tok.eos)",
    ),
]  # fmt: skip
LISTS = [
    "temperature=0.5, top_k=7",
    "temperature: 0.5\ntop_k: 7\nmax_tokens: 100",
    "temperature: 0.5, top_k: 7",
    "For chat, use `Temperature=0.5` and `TopK=7`.",
    "- **Temperature**: 0.5\n- **Top K**: 7",
    "1. temp = 0.5\n2. top-k = 7",
    "| Temperature | 0.5 |\n| Top-K | 7 |",
    "temperature 0.5; top_k 7",
    "Temperature of 0.5\nTop_K of 7",
    '"temperature": 0.5,\n"top_k": 7,',
]


def unread(settings):
    return [str(finding) for finding in settings.findings if finding.topic == "unread"]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("engine", "text"),
    [("llama.cpp", text) for text in LLAMA_CPP]
    + [("vllm", text) for text in VLLM]
    + [("ollama", text) for text in OLLAMA]
    + OTHERS,
)
def test_it_is_read_whole(engine, text, newline):
    settings = ls.parse_settings(text.replace("\n", newline))
    assert (settings.engine, settings.stated, unread(settings)) == (engine, BOTH, [])


@pytest.mark.parametrize("text", LISTS)
def test_a_list_needs_its_engine(text):
    settings = ls.parse_settings(text, "vllm")
    assert (settings.stated, unread(settings)) == (BOTH, [])
    with pytest.raises(ValueError, match="name the engine"):
        ls.parse_settings(text)


def test_a_list_may_use_another_engines_names():
    settings = ls.parse_settings("Temperature: 0, Repetition Penalty: 1.1", "llama.cpp")
    assert settings.stated == {"temperature": 0, "repeat_penalty": 1.1}


@pytest.mark.parametrize(
    ("text", "engine"),
    [
        ("model.generate(**inputs, max_new_tokens=9)", "transformers"),
        ("from vllm import LLM\nmodel = LLM('m')\nmodel.generate(prompts)", "vllm"),
        ("SamplingParams(stop_token_ids=ids, seed=seed)", "vllm"),
        ("c = OpenAI(base_url=f'http://{h}:11434/v1')\nc.completions.create(top_p=1)", "ollama"),
        ("import sglang\nparams = {'temperature': 0}\nllm.generate(prompts, params)", "sglang"),
    ],
)
def test_whose_python_it_is(text, engine):
    settings = ls.parse_settings(text)
    assert (settings.engine, unread(settings)) == (engine, [])


@pytest.mark.parametrize(
    "text",
    [
        "mlx_lm.generate --model $M -m 200 -p 'a --top-p 1' --temp=0.5 --top-k 7",
        "python -m mlx_lm server --trust-remote-code --temp 0.5 --top-k 7",
        "sampler = make_sampler(temp=0.5, top_k=7)\ngenerate(model, tok, p, sampler=sampler)",
    ],
)
def test_mlx_lm(text):
    settings = ls.parse_settings(text)
    assert (settings.engine, settings.chain) == ("mlx-lm", ls.TopK(7) | ls.Temperature(0.5))


LOG = """\
llama_model_loader: - kv  12: general.sampling.temp f32 = 0.600000
common_init_result: added </s> logit bias = -inf
sampler seed: 7
sampler params: 
\trepeat_last_n = 64, repeat_penalty = 1.000, frequency_penalty = 0.000, presence_penalty = 0.000
\ttop_k = 1, top_p = 0.950, min_p = 0.050, typical_p = 0.500, top_n_sigma = -1.000, temp = 0.800
\tmirostat = 0, mirostat_lr = 0.100, mirostat_ent = 5.000
sampler chain: logits -> ?penalties -> top-k -> typical -> temp-ext -> dist 
"""  # noqa: W291


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        (LOG, "argmax"),
        (LOG + LOG, "argmax"),
        (LOG.replace("top-k -> typical", "typical -> top-k"), "deterministic"),
        (LOG.replace("logits ->", "logits -> logit-bias ->"), "unknown"),
        (LOG.replace("top-k ->", "top-k -> shuffle ->"), "unknown"),
        (LOG.replace("temp = 0.800", "temp = 0.800, top_a = 0.100"), "unknown"),
        ("".join(f"llm-1  | {line}\n" for line in LOG.splitlines()), "argmax"),
        (
            "sampling: temp = 0.000, top_k = 40, repeat_last_n = 64, repeat_penalty = 1.000",
            "argmax",
        ),
        (LOG + "Then I sent repeat_penalty: 1.2", "unknown"),
        ("$ llama-cli -m a.gguf \\\n  -l 5+1\n" + LOG, "deterministic"),
    ],
)
def test_a_log(text, verdict):
    assert ls.audit(ls.parse_settings(text)).verdict == verdict


def test_a_report_of_late_2024_has_penalties_that_it_does_not_list():
    report = {"temperature": 0, "repeat_penalty": 2, "penalize_nl": True, "dry_multiplier": 0}
    settings = ls.parse_settings({"generation_settings": report | {"samplers": ["temperature"]}})
    assert settings.chain == ls.RepetitionPenalty(2, 64) | ls.Temperature(0)


def test_a_report_has_float32_values_and_null_for_a_ban():
    report = {"temperature": 0.800000011920929, "logit_bias": [{"bias": None, "token": 2}]}
    settings = ls.parse_settings({"generation_settings": report | {"samplers": ["temperature"]}})
    assert settings.chain == ls.parse("LogitBias({2: -inf}) | Temperature(0.8)")


@pytest.mark.parametrize(
    "text",
    [
        "[*]\ntemp = 0.5\n[one]\ntop-k = 1\n[two]\ntop-k = 7",
        "macros:\n  run: llama-server --temp 0.5\nmodels:\n  one:\n    cmd: ${run} --top-k 1\n"
        "  two:\n    cmd: ${run} --top-k 7",
        f"services:\n  one:\n    image: vllm/vllm-openai\n  two:\n    image: {IMAGE}\n"
        f"    command: {FLAGS}",
    ],
)
def test_several_models_are_refused_unless_one_is_picked(text):
    with pytest.raises(ValueError, match="2 models, so pick one: one, two"):
        ls.parse_settings(text)
    with pytest.raises(ValueError, match="no model 'three'; the choices are one, two"):
        ls.parse_settings(text, pick="three")
    settings = ls.parse_settings(text, pick="two")
    assert (settings.stated, unread(settings)) == (BOTH, [])


def test_nothing_can_be_picked_from_a_single_command():
    with pytest.raises(ValueError, match="name no models"):
        ls.parse_settings(FLAGS, pick="two")


@pytest.mark.parametrize(
    ("text", "chain"),
    [
        # A request's own route decides which part of it Ollama reads.
        (f"curl localhost:11434/v1/chat/completions -d '{CHAT}'", "TopK(40) | Temperature(0.5)"),
        (f"curl localhost:11434/api/chat -d '{CHAT}'", "TopK(40) | TopP(0.9) | Temperature(0.8)"),
        (
            f"python -m sglang.launch_server --preferred-sampling-params '{BODY}'\n"
            "curl h/v1/chat/completions -d '{\"messages\": []}'",
            "",
        ),
        ('vllm serve m --override-generation-config \'{"bad_words": ["a"]}\'', ""),
        ("llama-server --gpt-oss-20b-default --top-p 0.5", "TopP(0.5) | MinP(0.01)"),
        ("model.generate(ids, do_sample=True, top_k=None)", ""),
        (
            "llama-server --samplers dry --dry-base 3 --dry-sequence-breaker none\n"
            'curl h/completion -d \'{"dry_multiplier": 1, "dry_base": 0.5}\'',
            "DRY(1, 3, window=64)",
        ),
    ],
)
def test_each_channel_has_its_own_rules(text, chain):
    assert ls.parse_settings(text).chain == ls.parse(chain)


@pytest.mark.parametrize("text", ["SamplingParams()", "vllm serve m --generation-config vllm"])
def test_vllm_can_leave_the_models_settings_out(text):
    model = ls.parse_settings({"do_sample": True, "top_k": 1})
    assert ls.parse_settings("vllm serve m", base=model).chain == ls.TopK(1)
    assert ls.parse_settings(text, base=model).chain == ls.Chain()


def test_a_broken_vllm_config_is_not_taken_for_a_list():
    with pytest.raises(ValueError, match=r"YAML is broken.*line 3"):
        ls.parse_settings("model: m\noverride-generation-config:\n\ttemperature: 0", "vllm")
