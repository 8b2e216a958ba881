"""What is not understood never gets a verdict."""

import json
import pickle
import shlex
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import logitsieve as ls

GREEDY = "llama-server -m a.gguf --temp 0"
VLLM = "vllm serve m --override-generation-config '{\"temperature\": 0}'"
REQUEST = {"model": "m", "messages": [], "temperature": 0}
SERVICE = "services:\n  llm:\n    image: ghcr.io/ggml-org/llama.cpp:server\n    command: --temp 0\n"


@pytest.mark.parametrize(
    ("source", "part"),
    [
        (f"{GREEDY} $SAMPLING", "$SAMPLING"),
        (f'{GREEDY} "$@"', "$@"),
        (f"{GREEDY} --jinja ${{MORE}}", "${MORE}"),
        (f"{GREEDY} -fa $MORE", "$MORE"),
        (f"{GREEDY} $(cat flags.txt)", "$(cat flags.txt)"),
        (f"{GREEDY} `cat flags.txt`", "`cat flags.txt`"),
        (f"{GREEDY} {{{{ extra }}}}", "{{ extra }}"),
        (f"{GREEDY} ...", "..."),
        (f"{GREEDY} @flags.txt", "@flags.txt"),
        (f"{GREEDY} --top-a 0.5", "--top-a"),
        (f"{GREEDY} --frobnicate", "--frobnicate"),
        (f"{GREEDY} --models-preset a.ini", "a.ini"),
        (f"{GREEDY} --override-kv general.sampling.mirostat=int:2", "general.sampling"),
        (f"{GREEDY} --repeat-penalty $R", "$R"),
        ("llama-server.exe --temp 0 %MORE%", "%MORE%"),
        (".\\llama-server.exe --temp 0 @more", "@more"),
        (f"source env.sh\n{GREEDY}", "env.sh"),
        (f"export $(cat .env)\n{GREEDY}", ".env"),
        (f"R=2; bash -c '{GREEDY} --repeat-penalty $R'", "$R"),
        (f"env $VARS {GREEDY}", "$VARS"),
        (f"cat flags | xargs {GREEDY}", "xargs"),
        (f"export LLAMA_ARG_REPEAT_PENALTY=2\nsudo {GREEDY}", "LLAMA_ARG_REPEAT_PENALTY"),
        (f"{GREEDY}\nexport LLAMA_ARG_REPEAT_PENALTY=2", "LLAMA_ARG_REPEAT_PENALTY"),
        (f"if true; then R=2; else R=1; fi\n{GREEDY} --repeat-penalty $R", "$R"),
        (f"R=1\n[ -n \"$1\" ] && R=2\n{GREEDY} --repeat-penalty $R", "$R"),
        (f"R=1\nfor R in 1 2; do {GREEDY} --repeat-penalty $R; done", "$R"),
        (f"R=1\nread R\n{GREEDY} --repeat-penalty $R", "$R"),
        (f"R=1\nhot() {{\n  R=2\n}}\n{GREEDY} --repeat-penalty $R", "$R"),
        (f"R=1\ncase $1 in\n  hot) R=2 ;;\nesac\n{GREEDY} --repeat-penalty $R", "$R"),
        (f"{GREEDY}\npython client.py", "client.py"),
        (f"{GREEDY}\ncurl h/completion -d @body.json", "@body.json"),
        (f'{GREEDY}\ncurl h/completion -d "$BODY"', "$BODY"),
        (f"{GREEDY}\ncurl h/completion -d '{{}}'\ncurl h/completion -d '{{\"top_k\": 3}}'", "curl"),
        (f"{GREEDY}\nand my client sends a repeat penalty of 1.2", "repeat penalty"),
        (f"Repeat penalty is 1.2 in the UI\n{GREEDY}", "Repeat penalty"),
        ("./run.sh --temp 0", "./run.sh"),
        ("$BIN -m a.gguf --temp 0", "$BIN"),
        ("docker run mine/llm --temp 0", "mine/llm"),
        ("docker run --env-file .env ghcr.io/ggml-org/llama.cpp:server --temp 0", ".env"),
        ("docker run $OPTIONS ghcr.io/ggml-org/llama.cpp:server --temp 0", "$OPTIONS"),
        (f"[Service]\nEnvironmentFile=/etc/llama\nExecStart={GREEDY}", "/etc/llama"),
        (SERVICE + "    env_file: .env", ".env"),
        (SERVICE + "    extends: {file: base.yaml}", "extends"),
        (SERVICE + "    environment: [LLAMA_ARG_REPEAT_PENALTY]", "LLAMA_ARG_REPEAT_PENALTY"),
        (SERVICE + "  ui:\n    image: ui\n    environment: [REPEAT_PENALTY=2]", "REPEAT_PENALTY"),
        (f"models:\n  a:\n    cmd: {GREEDY} ${{more}}", "${more}"),
        (f"models:\n  a:\n    cmd: {GREEDY}\n    filters: {{setParams: {{min_p: 1}}}}", "min_p"),
        ("[a]\ntemp = 0\ntop-a = 1", "top-a"),
        (f"{VLLM} --config more.yaml", "more.yaml"),
        (f"{VLLM} --generation-config ./mine", "./mine"),
        ("model: m\ngeneration-config: ./mine", "./mine"),
        ("max-model-len: 9\ntemperature: 0", "temperature"),
        ("max-model-len: 9\nlogits-processors: [a.B]", "logits-processors"),
        ("override-generation-config:\n  temperature: ${T}", "${T}"),
        (f"{VLLM} --logits-processors a:B", "--logits-processors"),
        (f"{VLLM} --enforce-eager $MORE", "$MORE"),
        (f"{VLLM} --repetition-penalty 2", "--repetition-penalty"),
        ("vllm serve m --override-generation-config \"$CONFIG\"", "$CONFIG"),
        ("mlx_lm.generate --tem 0.7", "--tem"),
        ("SamplingParams(temperature=0, **more)", "**more"),
        ("SamplingParams(temperature=args.t)", "args.t"),
        ("SamplingParams(temperature=0, repeat_penalty=2)", "repeat_penalty"),
        ("p = SamplingParams(temperature=0)\np.min_tokens = 5", "p"),
        ("p = SamplingParams(temperature=0)\nllm.generate(x, other)", "other"),
        ("a = SamplingParams(temperature=0)\nb = SamplingParams(temperature=1)", "temperature=1"),
        ("t = 0\nif hot:\n    t = 1\nSamplingParams(temperature=t)", "t"),
        ("k = {'temperature': 0}\nk.update(more)\nSamplingParams(**k)", "**k"),
        ("model.generate(**kwargs, do_sample=False)", "**kwargs"),
        ("from tensorrt_llm import SamplingParams\nSamplingParams()", "SamplingParams"),
        (f"Sent to Ollama:\n{json.dumps(REQUEST)}", "Ollama"),
        (f"{json.dumps(REQUEST)}\nThe server has --repeat-penalty 2", "--repeat-penalty"),
        ("#!/bin/sh\nLLAMA_ARG_TOP_K=1\nllama-server", "LLAMA_ARG_TOP_K"),
        ("llama-server \\\n  # --top-k 20 \\\n  --temp 0", "# --top-k 20"),
        ("llama-server \\\n  # first \\\n  -c 9 \\ # second\n  --temp 0", "# first"),
        ("llama-server \\\n  # first\n  # second\n  --temp 0", "# first"),
        ("llama-server -c 9 \\ # first\n  -n 5 \\ # second\n  --temp 0", "# first"),
        ("llama-server -c 9 # first \\\n  --temp 0", "# first"),
        ("llama-server --temp 0 -m \\\n  # first \\\n  a.gguf", "# first"),
        (".\\llama-server.exe `\n  # first `\n  --temp 0", "# first"),
        ("llama-server.exe ^\nrem first ^\n  --temp 0", "rem first"),
        (SERVICE.replace("--temp 0", ">\n      --temp 0\n      # hm\n      --min-p 1"), "#"),
        (f"{GREEDY} --webui-config '{{\"temperature\": 1}}'", "--webui-config"),
        ("model.generate(ids, logits_processor=mine)", "logits_processor"),
        ("model.generate(ids, generation_config=config)", "generation_config"),
        ("model.generation_config.do_sample = True\nmodel.generate(ids)", "do_sample"),
        ("pipe(text, do_sample=False)", "pipe"),
        ("client.chat.completions.create(temperature=0, extra_body=more)", "more"),
        (f"{VLLM}\npipe(text, temperature=1)", "temperature=1"),
        (REQUEST | {"rep_penalty": 1.2}, "rep_penalty"),
        (REQUEST | {"do_sample": False, "temperature": 1}, "do_sample"),
        (REQUEST | {"repetition_penalty": 2, "min_tokens": 0, "top_a": 1}, "top_a"),
        (REQUEST | {"provider": {"options": {"repetitionPenalty": 2}}}, "repetitionPenalty"),
        (REQUEST | {"vllm_xargs": {"a": 1}}, "vllm_xargs"),
        ({"prompt": "", "n_predict": 1, "temperature": 0, "rep_pen": 2}, "rep_pen"),
        ({"sampler_priority": "top_k", "top_k": 1, "preset": "Creative"}, "preset"),
        ("curl h/v1/completions -d '{\"extra_body\": {\"top_k\": 1}}'", "extra_body"),
        ("FROM a\nPARAMETER temperature $T", "$T"),
        ("FROM a\nPARAMETER temperature 0\nPARAMETER repetition_penalty 2", "repetition_penalty"),
        ("FROM a\nPARAMETER temperature 0\nFROM b\nPARAMETER top_k 3", "FROM b"),
    ],
    ids=lambda value: str(value)[-40:],
)  # fmt: skip
def test_the_part_is_named(source, part):
    with warnings.catch_warnings(action="error"):
        found = ls.parse_settings(source)
        result = ls.audit(found)
    assert (result.verdict, result.changes) == ("unknown", {})
    assert part in str(result).partition("Not read:")[2]
    assert any("was not read" in one for one in ls.convert(found, found.engine).differences)
    again = pickle.loads(pickle.dumps(found))
    with pytest.raises(ValueError, match="not read") as caught:
        _ = again.chain
    assert part in str(caught.value)
    assert again.partial_chain == result.chain


@pytest.mark.parametrize(
    ("source", "engine"),
    [
        (REQUEST | {"repeat_penalty": 2}, "vllm"),
        (REQUEST | {"trace_id": "a", "top_a": 0}, None),
        ({"prompt": "", "n_predict": 1, "temperature": 0, "repetition_penalty": 2}, None),
        ({"options": {"temperature": 0, "mirostat": 2, "rep_pen": 2}}, None),
        (f"LLAMA_ARG_MIROSTAT=2 {GREEDY}", None),
        (f"source env.sh\n{VLLM}", None),
    ],
)
def test_what_the_engine_itself_ignores_leaves_the_verdict(source, engine):
    assert ls.audit(ls.parse_settings(source, engine)).verdict == "argmax"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ({"prompt": "", "max_length": 9, "temperature": 0.7}, "name the engine"),
        ({"max_length": 9, "temperature": 0.7}, "name the engine"),
        ("repetition_penalty: 1.1\ntypical_p: 0.9", "name the engine.*text-generation-webui"),
        ({"model": "m", "choices": [], "usage": {}}, "a server's reply"),
        ("FROM ubuntu\nENV LLAMA_ARG_TOP_K=1", "Dockerfile"),
        (f"{GREEDY}\n{VLLM}", "2 llama.cpp and vllm commands"),
        ("curl h/v1/completions -d @body.json", "@body.json"),
        ("docker compose up -d", "docker compose up"),
        ("services:\n  a:\n   b: 1\n  c: [", "YAML is broken"),
        (SERVICE + "    command: --temp 1", "gives command twice"),
        ("SamplingParams(temperature=0", "Python is broken on line 1"),
    ],
)
def test_refusals(source, words):
    with pytest.raises(ValueError, match=words):
        ls.parse_settings(source)


def _doubling(line, count=40):
    return "".join(line.format(i=i + 1, last=i) for i in range(count))


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("A0=xx\n" + _doubling("A{i}=$A{last}$A{last}\n") + GREEDY, "expand to more"),
        ("A0=(x)\n" + _doubling("A{i}=(${{A{last}[@]}} ${{A{last}[@]}})\n") + GREEDY, "expand to"),
        ("A='eval $A'\neval $A\n" + GREEDY, "nested more than 8"),
        ("a0: &a0\n  b: [x]\n" + _doubling("a{i}: &a{i} [*a{last}, *a{last}]\n"), "aliases"),
        ("a: &a\n  b: *a", "nested more than"),
        ("a:\n  b: " + "[" * 100, "nested more than"),
        ("macros:\n  a: ${a}${a}\nmodels:\n  m:\n    cmd: llama-server ${a}", "macros expand"),
        (_doubling("a{i} = [a{last}, a{last}]\n", 30) + "SamplingParams(a=a30)", "large"),
        ("SamplingParams(a=" + "[" * 10**4 + "]" * 10**4 + ")", "nested"),
        ("SamplingParams(a=" + "-" * 10**5 + "1)", "nested"),
        ("SamplingParams()" + "\n" * 2**20, "limited to 1 MB"),
    ],
    ids=lambda value: value[:20],
)  # fmt: skip
def test_limits(source, words):
    with pytest.raises(ValueError, match=words):
        ls.parse_settings(source)


def test_nothing_is_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ls.parse_settings(f"touch a; {GREEDY} $(touch b)")
    ls.parse_settings("open('c', 'w')\nSamplingParams(top_k=open('d', 'w'))")
    with pytest.raises(ValueError, match="YAML is broken"):
        ls.parse_settings("a:\n  b: !!python/object/apply:os.mkdir [e]")
    assert not list(tmp_path.iterdir())


# Each of these keeps temperature 0 from being argmax.
HIDDEN = [("repeat_penalty", 1.3), ("presence_penalty", 0.5), ("frequency_penalty", 0.5)]


def _flag(name):
    return f"--{name.replace('_', '-')}"


def _variable(name):
    return f"LLAMA_ARG_{name.upper()}"


IN_A_COMMAND = [
    lambda n, v: f"{GREEDY} {_flag(n)} {v}",
    lambda n, v: f"{GREEDY} {_flag(n)}={v}",
    lambda n, v: f"{GREEDY}\n  {_flag(n)} {v}",
    lambda n, v: f"{GREEDY} {n}={v}",
    lambda n, v: f"{GREEDY} '{_flag(n)} {v}'",
    lambda n, v: f"{_variable(n)}={v} {GREEDY}",
    lambda n, v: f"export {_variable(n)}={v}; {GREEDY}",
    lambda n, v: f"export {_variable(n)}={v};{GREEDY}",
    lambda n, v: f"declare -x {_variable(n)}={v}\n{GREEDY}",
    lambda n, v: f"setenv {_variable(n)} {v}\n{GREEDY}",
    lambda n, v: f"set -x {_variable(n)} {v}\n{GREEDY}",
    lambda n, v: f": ${{{_variable(n)}:={v}}}\n{GREEDY}",
    lambda n, v: f"env A=1 {_variable(n)}={v} {GREEDY}",
    lambda n, v: f"env -S '{_variable(n)}={v}' {GREEDY}",
    lambda n, v: f"srun --export=ALL,A=1,{_variable(n)}={v} {GREEDY}",
    lambda n, v: f"N={_variable(n)}; export $N={v}; {GREEDY}",
    lambda n, v: f"A='{_flag(n)} {v}'; {GREEDY} $A",
    lambda n, v: f"A='{_flag(n)} {v}'; B=A; {GREEDY} ${{!B}}",
    lambda n, v: f"A=({_flag(n)} {v}); {GREEDY} ${{A[*]}}",
    lambda n, v: f"A=; test -f x && A='{_flag(n)} {v}'; {GREEDY} $A",
    lambda n, v: f"A=; printf -v A %s '{_flag(n)} {v}'; {GREEDY} $A",
    lambda n, v: f"set -- {_flag(n)} {v}; {GREEDY} $@",
    lambda n, v: f"run() {{ {GREEDY} \"$@\"; }}; run {_flag(n)} {v}",
    lambda n, v: f"alias run='{GREEDY}'\nrun {_flag(n)} {v}",
    lambda n, v: f"alias llama-server='llama-server {_flag(n)} {v}'\n{GREEDY}",
    lambda n, v: f"echo {_flag(n)} {v} | xargs {GREEDY}",
    lambda n, v: f"eval \"{GREEDY} {_flag(n)} {v}\"",
    lambda n, v: f"{GREEDY} &\ncurl h/completion -d '{json.dumps({n: v})}'",
    lambda n, v: f"{GREEDY} &\necho '{json.dumps({n: v})}' | curl h/completion -d @-",
    lambda n, v: f"{GREEDY} &\nwget --post-data '{json.dumps({n: v})}' h/completion",
    lambda n, v: f"{GREEDY} &\nhttp h/completion {n}:={v}",
    lambda n, v: f"{GREEDY} &\ncurl 'h/completion?{n}={v}'",
    lambda n, v: f"{GREEDY}\n{json.dumps({n: v}, indent=2)}",
    lambda n, v: f"{GREEDY}\n{n}={v}",
]  # fmt: skip
AROUND_A_COMMAND = [
    lambda text: f"bash -c {shlex.quote(text)}",
    lambda text: f"ssh box {shlex.quote(text)}",
    lambda text: f"docker run --rm image sh -c {shlex.quote(text)}",
    lambda text: f"```\n{GREEDY}\n```\nand then\n```\n{text}\n```",
    lambda text: f"cd /srv && {text}",
    lambda text: f"(\n{text}\n)",
    lambda text: f"bash <<'END'\n{text}\nEND",
    lambda text: f"if true; then\n{text}\nfi",
]
IN_A_REQUEST = [
    lambda n, v: {n: v},
    lambda n, v: {n.upper(): v},
    lambda n, v: {n.title().replace("_", ""): v},
    lambda n, v: {n[:3] + n[4:]: v},
    lambda n, v: {f"sampling.{n}": v},
    lambda n, v: {"extra_body": {n: v}},
    lambda n, v: {"extra_body": {"extra_body": {n: v}}},
    lambda n, v: {"config": {"inner": [{n: v}]}},
    lambda n, v: {"config": json.dumps({n: v})},
    lambda n, v: {"fields": [{"key": n, "value": v}]},
    lambda n, v: {"args": f"{_flag(n)} {v}"},
    lambda n, v: {"chat_template_kwargs": {n: v}},
]
AROUND_A_REQUEST = [
    json.dumps,
    repr,
    lambda body: json.dumps({"request": body}),
    lambda body: json.dumps([body]),
    lambda body: f"curl h/v1/chat/completions -d {shlex.quote(json.dumps(body))}",
    lambda body: f"body = {body!r}\nclient.chat.completions.create(**body)",
    lambda body: f"requests.post(url, data=json.dumps({body!r}))",
    lambda body: "\n".join(f"{name}: {json.dumps(value)}" for name, value in body.items()),
    lambda body: f"INFO request: {json.dumps(body)}",
]
IN_PYTHON = [
    lambda n, v: f"SamplingParams(temperature=0, {n}={v})",
    lambda n, v: f"k = {{'{n}': {v}}}\nSamplingParams(temperature=0, **k)",
    lambda n, v: f"k = {{}}\nk['{n}'] = {v}\nSamplingParams(temperature=0, **k)",
    lambda n, v: f"k = {{}}\nj = k\nj.update({n}={v})\nSamplingParams(temperature=0, **k)",
    lambda n, v: f"p = SamplingParams(temperature=0)\nsetattr(p, '{n}', {v})",
    lambda n, v: f"p = SamplingParams(temperature=0)\np = replace(p, {n}={v})",
    lambda n, v: f"make = partial(SamplingParams, {n}={v})\nSamplingParams(temperature=0)",
    lambda n, v: f"def run({n}={v}):\n    return SamplingParams(temperature=0, {n}={n})",
]
AROUND_A_SCRIPT = [
    lambda text: json.dumps({"services": {"a": {"image": "x", "command": ["sh", "-c", text]}}}),
    lambda text: f"containers:\n- command: [sh, -c]\n  args: [{json.dumps(text)}]",
    lambda text: f"subprocess.run({text!r}, shell=True)",
    lambda text: f"[Service]\nExecStart=/bin/sh -c {shlex.quote(text.replace(chr(10), '; '))}",
]
AROUND_ANYTHING = [
    lambda text: text,
    lambda text: f"Is this greedy?\n```\n{text}\n```\nIt doesn't seem so.",
    lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    lambda text: f"PARAMETER temperature 0\n{text}",
    lambda text: f"{text}\n{json.dumps(REQUEST)}",
    lambda text: "".join(f"> {line}\n" for line in text.split("\n")),
]


@st.composite
def hidden_settings(draw):
    def one_of(wrappers):
        return draw(st.sampled_from(wrappers))

    setting, kind = one_of(HIDDEN), draw(st.integers(0, 4))
    if kind == 0:
        text = one_of(IN_PYTHON)(*setting)
    elif kind == 1:
        text = one_of(AROUND_A_REQUEST)(REQUEST | one_of(IN_A_REQUEST)(*setting))
    else:
        text = one_of(IN_A_COMMAND)(*setting)
        for wrapper in draw(st.lists(st.sampled_from(AROUND_A_COMMAND), max_size=2)):
            text = wrapper(text)
        text = one_of(AROUND_A_SCRIPT)(text) if kind == 2 else text
    return one_of(AROUND_ANYTHING)(text)


@pytest.mark.slow
@settings(max_examples=8 * settings.default.max_examples)
@given(hidden_settings())
def test_a_hidden_setting_never_gets_a_wrong_verdict(text):
    try:
        verdict = ls.audit(ls.parse_settings(text)).verdict
    except ValueError:
        verdict = "unknown"
    assert verdict in ("deterministic", "unknown")
