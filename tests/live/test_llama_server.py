"""The profile, the readers and `convert` against a real llama-server. Run by `make test-servers`.

A *foil* is what a plausible but wrong profile would run. A test that has one also shows that the
server does something else, and so that it would notice that bug.
"""

import json
import shlex
from types import SimpleNamespace

import live_servers as servers
import numpy as np
import pytest
from live_servers import KEEPER, PETS, curl, our_probs, read, tokens_of

import logitsieve as ls
from logitsieve.core.tokenizer import TokenTexts
from logitsieve.playground.chains import PageChain
from logitsieve.playground.config import PlaygroundConfig
from logitsieve.playground.exports import as_settings
from logitsieve.playground.messages import ExportRequest

ENGINE = "llama.cpp@b9222"
VOCABULARY = 49_152
BONES, FISH, EGGS = 6542, 2698, 5246  # The likeliest tokens after PETS.
ORDERS = "Ann: tea\nBob: milk\nAnn: cake\nBob: soup\nAnn:"
ANSWERED = "<|im_start|>user\nName a colour.<|im_end|>\n<|im_start|>assistant\nBlue is a colour."


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with servers.llama_server(tmp_path_factory.mktemp("llama-server")) as running:
        yield running


def complete(server, text, request=()):
    asked = {"n_predict": 1, "n_probs": VOCABULARY, "post_sampling_probs": True}
    return server.post("/completion", {"prompt": tokens_of(text), **asked, **dict(request)})


def their_probs(server, text, request=()):
    probs = np.zeros(VOCABULARY)
    for entry in complete(server, text, request).json()["completion_probabilities"][0]["top_probs"]:
        probs[entry["id"]] = entry["prob"]
    return probs


def distance(settings, text, theirs):
    return np.abs(our_probs(settings, tokens_of(text)) - theirs).sum() / 2


def assert_runs(server, settings, text, request=(), foil=None):
    theirs = their_probs(server, text, request)
    assert distance(settings, text, theirs) < 1e-3
    if np.count_nonzero(theirs) <= 100:  # Its float32 sums move only a deep cut.
        assert np.array_equal(our_probs(settings, tokens_of(text)) > 0, theirs > 0)
    if foil is not None:
        assert distance(read(foil, ENGINE), text, theirs) > 5e-3


def started(folder, command, variables=None):
    """A server with the flags of a command line, whichever of llama.cpp's programs that names."""
    return servers.llama_server(folder, shlex.split(command.replace("\\\n", ""))[1:], variables)


# Requests

CHOICES = {
    "temperature": [0.5, 1.3],
    "top_k": [0, 5, 200],
    "top_p": [0.5, 0.9, 1.0],
    "min_p": [0.0, 0.01, 0.2],
    "typical_p": [0.3, 0.9],
    "min_keep": [3, 12],
    "repeat_penalty": [0.9, 1.3],
    "frequency_penalty": [0.4],
    "presence_penalty": [-0.3, 1.0],
    "repeat_last_n": [-1, 0, 16],
    "dry_multiplier": [0.8, 3.0],
    "dry_base": [1.2],
    "dry_allowed_length": [1],
    "dry_penalty_last_n": [-1, 20],
    "xtc_probability": [1.0],
    "xtc_threshold": [0.05],
    "dynatemp_range": [0.4],
    "dynatemp_exponent": [2.0],
    "logit_bias": [[[FISH, 1.0], [260, -1.5]]],
}


@pytest.mark.parametrize("seed", range(60))
def test_a_mixture_of_settings(server, seed):
    rng = np.random.default_rng(seed)
    request = {k: v[rng.integers(len(v))] for k, v in CHOICES.items() if rng.random() < 0.4}
    if seed % 2:
        stages = ["penalties", "dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]
        request["samplers"] = rng.permutation(stages)[:7].tolist()
    text = (PETS, KEEPER, ORDERS)[seed // 20]
    assert_runs(server, read(request, ENGINE), text, request)


DRY = {"dry_multiplier": 0.8}
SHORT_DRY = {"dry_multiplier": 2.0, "dry_allowed_length": 1, "top_k": 0, "min_p": 0}
PENALTY = {"repeat_penalty": 1.3}
XTC = {"xtc_probability": 1.0, "xtc_threshold": 0.08}

# Each has a prompt, a request, and what its foil changes in that request.
RULES = {
    "top-k is 40": (PETS, {"min_p": 0}, {"top_k": 50}),
    "top-p is 0.95": (PETS, {}, {"top_p": 1.0}),
    "min-p is 0.05": (KEEPER, {}, {"min_p": 0.0}),
    "temperature is 0.8": (PETS, {}, {"temperature": 1.0}),
    "temperature is last": (PETS, {"temperature": 2}, {"samplers": "tkpm"}),
    "null is the default": (PETS, {"top_k": None, "min_p": 0}, {"top_k": 0}),
    "other engines' names do nothing": (PETS, {"repetition_penalty": 1.3}, PENALTY),
    "penalties see 64 tokens": (KEEPER, {"frequency_penalty": 0.5}, {"repeat_last_n": -1}),
    "penalties see all at -1": (
        KEEPER,
        {"frequency_penalty": 0.5, "repeat_last_n": -1},
        {"repeat_last_n": 64},
    ),
    "penalties see nothing at 0": (PETS, PENALTY | {"repeat_last_n": 0}, {"repeat_last_n": -1}),
    "DRY sees all": (KEEPER, DRY, {"dry_penalty_last_n": 64}),
    "DRY sees all at -1": (KEEPER, DRY | {"dry_penalty_last_n": -1}, {"dry_penalty_last_n": 0}),
    "DRY sees its window": (KEEPER, DRY | {"dry_penalty_last_n": 64}, {"dry_penalty_last_n": -1}),
    "DRY runs with a base below 1": (KEEPER, DRY | {"dry_base": 0.5}, {"dry_multiplier": 0}),
    "a base below 1 is not 1": (PETS, SHORT_DRY | {"dry_base": 0.5}, {"dry_base": 1}),
    "DRY has breakers": (ORDERS, SHORT_DRY, {"dry_sequence_breakers": ["#"]}),
    "breakers replace the usual": (
        ORDERS,
        SHORT_DRY | {"dry_sequence_breakers": ["#"]},
        {"dry_sequence_breakers": ["#", ":"]},
    ),
    "a breaker is found within a token": (
        PETS,
        DRY | {"dry_sequence_breakers": ["ike"]},
        {"dry_sequence_breakers": ["#"]},
    ),
    "a breaker spans tokens": (
        PETS,
        DRY | {"dry_sequence_breakers": ["dog likes"]},
        {"dry_sequence_breakers": ["#"]},
    ),
    "aliases are dropped": (
        PETS,
        {"samplers": ["top_k", "nucleus", "min-p", "temp"]},
        {"samplers": "kpmt"},
    ),
    "capitals are dropped": (PETS, {"samplers": ["top_k", "Temperature"]}, {"samplers": "kt"}),
    "a string is letters": (PETS, {"samplers": "tkm", "temperature": 0.4}, {"samplers": "kmt"}),
    "a stage can run twice": (PETS, {"samplers": "ktt"}, {"samplers": "kt"}),
    "an empty order runs nothing": (PETS, {"samplers": []}, {"samplers": None}),
    "top-p above 1 is off": (PETS, {"top_p": 1.5}, {"top_p": None}),
    "top-p below 0 keeps one": (PETS, {"top_p": -1}, {"top_p": 1}),
    "min-p above 1 keeps one": (PETS, {"min_p": 1.5}, {"min_p": 0}),
    "min-p below 0 is off": (KEEPER, {"min_p": -1}, {"min_p": None}),
    "typical below 0 keeps one": (PETS, {"typical_p": -1}, {"typical_p": 1}),
    "top-k below 0 is off": (PETS, {"top_k": -3, "min_p": 0}, {"top_k": None}),
    "temperature below 0 is greedy": (PETS, {"temperature": -1}, {"temperature": None}),
    "temperature 0 follows a penalty": (PETS, PENALTY | {"temperature": 0}, {"repeat_penalty": 1}),
    "temperature 0 follows XTC": (PETS, XTC | {"temperature": 0}, {"xtc_probability": 0}),
    "temperature 0 can be dynamic": (
        PETS,
        {"temperature": 0, "dynatemp_range": 0.5},
        {"dynatemp_range": 0},
    ),
    "dynamic temperature has an exponent": (
        KEEPER,
        {"dynatemp_range": 0.7, "dynatemp_exponent": 3},
        {"dynatemp_exponent": 1},
    ),
    "XTC is certain above 1": (PETS, XTC | {"xtc_probability": 2}, {"xtc_probability": 0}),
    "XTC heeds min_keep": (PETS, XTC | {"top_k": 5, "min_keep": 4}, {"min_keep": 0}),
    "top-p heeds min_keep": (PETS, {"top_p": 0.1, "min_keep": 5}, {"min_keep": 0}),
    "top-k does not": (PETS, {"top_k": 2, "min_keep": 5}, {"top_k": 5}),
    "top-n-sigma is before top-k": (PETS, {"top_n_sigma": 0.5}, {"samplers": "kspmt"}),
    "top-n-sigma at 0 is off": (PETS, {"top_n_sigma": 0}, {"top_n_sigma": 0.001}),
    "a bias is before the penalties": (
        PETS,
        PENALTY | {"logit_bias": [[BONES, 5]]},
        {"logit_bias": [[BONES, 6.5]]},
    ),
    "biases add up": (PETS, {"logit_bias": [[FISH, 1], [FISH, 1]]}, {"logit_bias": [[FISH, 1]]}),
    "false bans": (PETS, {"logit_bias": {str(BONES): False}}, {"logit_bias": []}),
    "text biases each token": (
        PETS,
        {"logit_bias": [[" fish eggs", 1]]},
        {"logit_bias": [[FISH, 1]]},
    ),
    "ignore_eos bans the end": (ANSWERED, {"ignore_eos": True}, {"ignore_eos": False}),
    "Mirostat 1": (PETS, {"mirostat": 1, "mirostat_tau": 3}, {"mirostat": 2}),
    "Mirostat 2": (PETS, {"mirostat": 2, "mirostat_tau": 3}, {"mirostat_tau": 5}),
    "Mirostat follows temperature": (PETS, {"mirostat": 2, "temperature": 0.5}, {"temperature": 1}),
    "Mirostat skips the rest": (PETS, PENALTY | {"mirostat": 2, "top_k": 3}, {"mirostat": 0}),
    "adaptive-p must be listed": (PETS, {"adaptive_target": 0.1}, {"samplers": "kpmta"}),
    "adaptive-p is last": (PETS, {"adaptive_target": 0.1, "samplers": "akm"}, {"samplers": "km"}),
}


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_of_requests(server, rule):
    text, request, changes = RULES[rule]
    assert_runs(server, read(request, ENGINE), text, request, foil=request | changes)


def test_the_newest_profile_is_not_this_builds(server):
    assert distance(read(DRY, "llama.cpp"), KEEPER, their_probs(server, KEEPER, DRY)) > 0.1


@pytest.mark.parametrize("name", ["repeat_last_n", "dry_penalty_last_n"])
def test_a_window_below_minus_one_is_refused(server, name):
    reply = server.client.post("/completion", json={"prompt": PETS, "n_predict": 1, name: -2})
    assert reply.status_code == 400
    with pytest.raises(ValueError, match=name):
        read({name: -2}, ENGINE)


def test_a_request_with_no_breakers_is_refused(server):
    request = {"prompt": PETS, "n_predict": 1, "dry_sequence_breakers": []}
    assert server.client.post("/completion", json=request).status_code == 400
    assert any("refuses" in finding.message for finding in read(request, ENGINE).findings)


# Flags and the environment

# Each has a prompt, flags, and a foil.
FLAGS = {
    "the last flag counts": (PETS, "--top-k 2 --top_k 7", "--top-k 2"),
    "temperature below 0 is 0": (PETS, "--temp -0.2 --dynatemp-range 0.5", "--dynatemp-range 0.5"),
    "a base below 1 is ignored": (
        PETS,
        "--dry-multiplier 2 --dry-allowed-length 1 --dry-base 0.5",
        "--dry-multiplier 0",
    ),
    "both windows take -1": (
        KEEPER,
        "--frequency-penalty 0.3 --repeat-last-n -1 --dry-multiplier 0.8 --dry-penalty-last-n -1",
        "--frequency-penalty 0.3 --dry-multiplier 0.8",
    ),
    "aliases count": (PETS, "--samplers 'top-k;temp;nucleus;min-p' --temp 0.4", "--temp 0.4"),
    "typ is typ_p": (PETS, "--samplers 'top_k;typ' --typical 0.5", "--samplers top_k"),
    "letters": (PETS, "--sampling-seq tkm --temp 0.4", "--sampling-seq kmt --temp 0.4"),
    "ent is tau": (PETS, "--mirostat 2 --mirostat-ent 3 --mirostat-lr 1", "--mirostat 2"),
    "--ignore-eos": (ANSWERED, "--ignore-eos", "--temp 0.8"),
}


@pytest.mark.parametrize("rule", FLAGS)
def test_a_rule_of_flags(tmp_path, rule):
    text, flags, foil = FLAGS[rule]
    command = f"llama-server {flags}"
    with started(tmp_path, command) as server:
        assert_runs(server, read(command, ENGINE), text, foil=f"llama-server {foil}")


def test_a_flag_with_an_equals_sign_is_refused(tmp_path):
    command = "llama-server --temp=0"
    with pytest.raises(servers.ExitedError, match="--temp=0"), started(tmp_path, command):
        pass
    assert any("--temp" in str(finding) for finding in read(command, ENGINE).findings)


VARIABLES = {"TOP_K": "3", "TEMPERATURE": "0.3", "TOP_P": "0.5", "MIN_P": "0.9"}
VARIABLES |= {"REPEAT_PENALTY": "1.3", "PRESENCE_PENALTY": "1", "FREQUENCY_PENALTY": "1"}


@pytest.mark.parametrize(("flags", "top_k"), [("", 3), ("--top-k 6", 6)])
def test_only_top_k_comes_from_the_environment(tmp_path, flags, top_k):
    variables = {f"LLAMA_ARG_{name}": value for name, value in VARIABLES.items()}
    command = f"llama-server -m model.gguf {flags}"
    script = "".join(f"export {name}={value}\n" for name, value in variables.items()) + command
    with started(tmp_path, command, variables) as server:
        assert_runs(server, read(script, ENGINE), PETS)
        assert np.count_nonzero(their_probs(server, PETS)) == top_k


COMMAND = (
    "llama-server --temp 0.6 --top-k 20 --top-p 0.9 --min-p 0.02 --repeat-penalty 1.05 "
    "--repeat-last-n 32 --dry-multiplier 0.4 --dry-base 2.5 --dry-allowed-length 1 "
    "--samplers 'penalties;dry;top_k;temperature;top_p;min_p'"
)


@pytest.fixture(scope="module")
def flagged(tmp_path_factory):
    # Below this verbosity, the log says nothing of the sampler.
    with started(tmp_path_factory.mktemp("flagged"), f"{COMMAND} -lv 4") as running:
        yield running


@pytest.mark.parametrize(
    ("request_", "foil"),
    [
        ({"top_k": 5}, COMMAND),
        ({"temperature": 1.4, "repeat_penalty": 1}, COMMAND),
        ({"samplers": ["top_k", "temp"]}, f"{COMMAND} --samplers 'top_k;temp'"),
        ({"top_k": None}, f"{COMMAND} --top-k 40"),
        ({"dry_base": 0.5}, f"{COMMAND} --dry-base 1.75"),
    ],
    ids=lambda value: json.dumps(value) if isinstance(value, dict) else "",
)
def test_a_request_lies_over_the_flags(flagged, request_, foil):
    script = f"{COMMAND}\n{curl('/completion', {'prompt': PETS} | request_)}"
    assert_runs(flagged, read(script, ENGINE), KEEPER, request_, foil)


# What the server says of its own settings


def report(server, kind, request):
    """The text that a user would paste after making this request."""
    seen = len(server.log)
    reply = complete(server, KEEPER, request | {"n_probs": 0})
    if kind == "log":
        return server.log_with("adaptive_decay", seen)
    return reply.text if kind == "reply" else server.get(kind).text


@pytest.mark.parametrize("engine", [None, ENGINE])
@pytest.mark.parametrize("kind", ["/props", "/slots", "reply", "log"])
def test_a_report_reads_back(flagged, kind, engine):
    request = {"top_k": 9, "presence_penalty": 0.25}
    settings = read(report(flagged, kind, request), engine)
    request = {} if kind == "/props" else request  # It tells of the server, not of a request.
    stated = read(COMMAND, ENGINE).stated | request
    assert {name: settings.values[name] for name in stated} == stated
    assert_runs(flagged, settings, KEEPER, request)


@pytest.mark.parametrize(
    "rule",
    [
        "false bans",
        "biases add up",
        "ignore_eos bans the end",
        "breakers replace the usual",
        "Mirostat 2",
        "top-p heeds min_keep",
        "dynamic temperature has an exponent",
        "aliases are dropped",
        "an empty order runs nothing",
    ],
)
def test_a_reply_holds_all_of_a_request(server, rule):
    text, request, _ = RULES[rule]
    reply = complete(server, text, request | {"n_probs": 0}).text
    assert_runs(server, read(reply, ENGINE), text, request)


PRESETS = """\
version = 1

[*]
top-k = 12
temp = 1.3

[smol]
model = model.gguf
temp = 0.5
repeat-penalty = 1.1
"""


def test_presets(tmp_path):
    (tmp_path / "presets.ini").write_text(PRESETS)
    with servers.llama_server(tmp_path, ["--models-preset", "presets.ini"], model=None) as router:
        foil = {"top_k": 12, "temperature": 1.3, "repeat_penalty": 1.1}
        assert_runs(router, read(PRESETS, ENGINE), PETS, {"model": "smol"}, foil)


# What `convert` writes

SOURCES = [
    ("transformers", {"do_sample": True, "temperature": 0.7, "top_p": 0.8}),
    ("transformers", {"do_sample": True, "temperature": 1.4, "repetition_penalty": 1.2}),
    ("transformers", {"repetition_penalty": 1.3}),
    ("vllm", {"temperature": 0.6, "top_p": 0.9, "min_p": 0.1, "top_k": 30}),
    ("vllm", {}),
    ("sglang", {"temperature": 0.5, "top_p": 0.9, "top_k": 25}),
    ("mlx-lm", {"temp": 1.5, "top_p": 0.8, "top_k": 6, "repetition_penalty": 1.2}),
    ("ollama@0.24.0", {"temperature": 1.1}),
    ("llama-cpp-python", {"temperature": 1.2, "typical_p": 0.7}),
    ("llama.cpp", {"dry_multiplier": 0.8}),
    ("llama.cpp", {"dry_multiplier": 0.8, "dry_penalty_last_n": 200, "dynatemp_range": 0.5}),
    ("llama.cpp-2024", {"mirostat": 2, "mirostat_tau": 3.0}),
]


def assert_converts(source, folder):
    conversion = ls.convert(source, ENGINE)
    assert conversion.differences == []
    is_request = conversion.text.startswith("{")
    request = json.loads(conversion.text) if is_request else {}
    with started(folder, "llama-server" if is_request else conversion.text) as server:
        for text in (PETS, KEEPER, ORDERS):
            assert_runs(server, source, text, request)


@pytest.mark.parametrize(("engine", "stated"), SOURCES, ids=str)
def test_converted_settings(tmp_path, engine, stated):
    assert_converts(read(stated, engine), tmp_path)


@pytest.mark.parametrize(
    "chain",
    [
        "Temperature(1.5) | TopNSigma(1) | MinP(0.1)",
        "TopK(20) | XTC(probability=1, threshold=0.08) | Temperature(0.7)",
        "FrequencyPenalty(0.5, window=90, history='all') | TopK(15)",
    ],
)
def test_a_converted_chain(tmp_path, chain):
    assert_converts(ls.parse(chain), tmp_path)


# What the playground copies


@pytest.mark.parametrize(
    "chain",
    [
        "Ban(['fish', 'milk']) | TopK(20) | Temperature(0.8)",
        "LogitBias({'bones': -2, 'eggs': 1.5}) | MinP(0.05)",
        "Ban(['fish']) | DRY(0.8, window=200, breakers=[':']) | TopK(10)",
    ],
)
def test_a_copy_from_the_playground(tmp_path, chain):
    model = SimpleNamespace(texts=TokenTexts(servers.tokenizer()), vocabulary=VOCABULARY)
    written, export = PageChain(chain, (), model), ExportRequest(form=ENGINE)
    copied = as_settings(export, written, PlaygroundConfig("SmolLM2"))
    assert not [note for note in copied["notes"] if "not the same" in note]
    # This build's server drops the flags' biases, so the page says what to send it.
    (field,) = (note.partition("request: ")[2] for note in copied["notes"] if "request: " in note)
    with started(tmp_path, copied["text"]) as server:
        for text in (PETS, KEEPER):
            assert_runs(server, written.runnable(), text, json.loads(f"{{{field}}}"))
        assert_runs(server, written.runnable()[1:], PETS)
        assert distance(written.runnable(), PETS, their_probs(server, PETS)) > 5e-3
