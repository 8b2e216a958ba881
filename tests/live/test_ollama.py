"""The profile, the readers and `convert` against a real Ollama. Run by `make test-servers`.

Ollama does not report the distribution that it draws from, so there are two other ways to see it.
Greedy settings give a text that we can predict. Otherwise it draws by walking down the tokens, best
first, until their sum passes a number that the seed fixes, and we can predict that token.

A *foil* is what a plausible but wrong profile would run. Each test shows that its foil fails.
"""

import itertools

import live_servers as servers
import numpy as np
import pytest
from live_servers import KEEPER, PETS, curl, our_probs, read, tokenizer, tokens_of

import logitsieve as ls

ENGINE = "ollama@0.24.0"
LENGTH = 10
SEEDS = range(1, 21)
# With this template, the routes that have no `raw` also pass the prompt on as it is.
HEAD = "FROM ./model.gguf\nTEMPLATE {{ .Prompt }}\nPARAMETER num_thread 1\n"
_NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with servers.ollama(tmp_path_factory.mktemp("ollama")) as running:
        (running.folder / "Modelfile").write_text(HEAD)
        running.run("ollama", "create", "plain")
        yield running


def modelfile(parameters):
    return "FROM plain\n" + "".join(f"PARAMETER {k} {v}\n" for k, v in parameters.items())


def create(server, text):
    name = f"model{next(_NUMBERS)}"
    (server.folder / "Modelfile").write_text(text)
    server.run("ollama", "create", name)
    return name


def generate(server, body, **options):
    body = body | {"raw": True, "stream": False, "options": body.get("options", {}) | options}
    return server.post("/api/generate", body).json()["response"]


def our_text(settings, text):
    prompt, generated = tokens_of(text), []
    for _ in range(LENGTH):
        (token,) = np.flatnonzero(our_probs(settings, prompt, generated))
        generated.append(int(token))
    return tokenizer().decode(generated)


def assert_writes(server, body, settings, foil):
    theirs = generate(server, body, num_predict=LENGTH)
    assert theirs == our_text(settings, body["prompt"])
    assert theirs != our_text(foil, body["prompt"])


def uniform(seed):
    """The first double that C++ takes from a Mersenne Twister with this seed."""
    low, high = np.random.RandomState(seed).randint(2**32, size=2, dtype=np.uint32).tolist()
    return (low + high * 2**32) / 2**64


def our_draws(probs, seed):
    """The texts that the draw can give. Its float16 cache may swap near ties and move a sum."""
    tokens = np.flatnonzero(probs)
    left = probs[tokens]
    before = np.array([left[left > p * 1.01].sum() for p in left])
    through = np.array([left[left >= p / 1.01].sum() for p in left])
    reached = (before - 0.003 <= uniform(seed)) & (uniform(seed) <= through + 0.003)
    return {tokenizer().decode([token]) for token in tokens[reached]}


def misses(settings, text, drawn):
    probs = our_probs(settings, tokens_of(text))
    return {seed: token for seed, token in drawn.items() if token not in our_draws(probs, seed)}


def assert_draws(server, body, settings, *foils):
    drawn = {seed: generate(server, body, num_predict=1, seed=seed) for seed in SEEDS}
    assert misses(settings, body["prompt"], drawn) == {}
    for foil in foils:
        assert misses(foil, body["prompt"], drawn)


GREEDY = {"temperature": 0}
PLAIN = GREEDY | {"repeat_penalty": 1}

# Each has options, and what its foil changes in them.
GREEDY_RULES = {
    "the penalty is 1.1": (GREEDY, {"repeat_penalty": 1}),
    "the penalty can be turned off": (PLAIN, {"repeat_penalty": 1.1}),
    "a window of -1 is off": (GREEDY | {"repeat_last_n": -1}, {"repeat_last_n": 512}),
    "a window of 0 is off": (GREEDY | {"repeat_last_n": 0}, {"repeat_last_n": 512}),
    "a short window": (GREEDY | {"repeat_penalty": 1.5, "repeat_last_n": 8}, {"repeat_last_n": 64}),
    "frequency": (PLAIN | {"frequency_penalty": 0.8}, {"frequency_penalty": 0}),
    "presence": (PLAIN | {"presence_penalty": 1.5}, {"presence_penalty": 0}),
    "temperature 0 follows typical": (PLAIN | {"typical_p": 0.2}, {"typical_p": 1}),
    "temperature below 0": ({"temperature": -1}, {"repeat_penalty": 1}),
    "top-k 1 follows the penalty": ({"top_k": 1, "temperature": 2}, {"repeat_penalty": 1}),
    "top-p 0": ({"top_p": 0, "temperature": 2}, {"repeat_penalty": 1}),
    "min-p 1": ({"min_p": 1, "temperature": 2}, {"repeat_penalty": 1}),
}


@pytest.mark.parametrize("rule", GREEDY_RULES)
def test_greedy_text(server, rule):
    options, changes = GREEDY_RULES[rule]
    body = {"model": "plain", "prompt": PETS, "options": options}
    assert_writes(server, body, read(body, ENGINE), read(options | changes, ENGINE))


def test_the_newest_profile_is_not_this_versions(server):
    body = {"model": "plain", "prompt": PETS, "options": GREEDY}
    assert_writes(server, body, read(body, ENGINE), read(body, "ollama"))
    assert ls.audit(read(body, ENGINE)).verdict == "deterministic"


def llama_cpp(**stated):
    """A foil with Ollama's defaults, for what its own settings cannot say."""
    return read({"top_p": 0.9, "min_p": 0, "repeat_penalty": 1.1} | stated, "llama.cpp")


# Each has a prompt, a request, and foils.
RANDOM_RULES = {
    "defaults": (
        PETS,
        {"options": {}},
        [{"temperature": 0.7}, {"top_k": 50}, {"top_p": 0.95}, {"repeat_penalty": 1}],
    ),
    "min-p is off": (KEEPER, {"options": {"temperature": 2}}, [{"temperature": 2, "min_p": 0.05}]),
    "penalties see 64 tokens": (
        KEEPER,
        {"options": {"frequency_penalty": 1}},
        [{"frequency_penalty": 1, "repeat_last_n": -1}],
    ),
    "frequency counts": (
        KEEPER,
        {"options": {"frequency_penalty": 0.5, "repeat_last_n": 200}},
        [{"presence_penalty": 0.5, "repeat_last_n": 200}],
    ),
    "temperature is last": (
        PETS,
        {"options": {"temperature": 3, "min_p": 0.3}},
        [{"temperature": 3, "min_p": 0.3, "samplers": "etkpm"}],
    ),
    "typical is before top-p": (
        PETS,
        {"options": {"typical_p": 0.6, "top_p": 0.6}},
        [{"typical_p": 0.6, "top_p": 0.6, "samplers": "ekpymt"}],
    ),
    "top-k 0 is off": (PETS, {"options": {"top_k": 0, "top_p": 0.7}}, [{"top_p": 0.7}]),
    "top-p above 1 is off": (PETS, {"options": {"top_p": 1.5}}, [{}]),
    "Mirostat is ignored": (
        PETS,
        {"options": {"mirostat": 2, "mirostat_tau": 2}},
        [{"mirostat": 2, "mirostat_tau": 2}],
    ),
    "only options count": (PETS, {"temperature": 0, "options": {}}, [{"temperature": 0}]),
}


@pytest.mark.parametrize("rule", RANDOM_RULES)
def test_draws(server, rule):
    text, request, foils = RANDOM_RULES[rule]
    body = {"model": "plain", "prompt": text} | request
    settings = read(curl("/api/generate", body), ENGINE)
    assert_draws(server, body, settings, *(llama_cpp(**foil) for foil in foils))


PARAMETERS = {"temperature": 0.4, "top_k": 12, "top_p": 0.7, "min_p": 0.02, "repeat_penalty": 1.05}


@pytest.fixture(scope="module")
def tuned(server):
    return create(server, modelfile(PARAMETERS) + 'PARAMETER stop "<|im_end|>"\nSYSTEM Be brief.')


def test_options_lie_over_the_modelfile(server, tuned):
    body = {"model": tuned, "prompt": PETS, "options": {"temperature": 1.5, "top_p": 0.9}}
    own = read(modelfile(PARAMETERS), ENGINE)
    assert_draws(server, body, read(body, ENGINE, base=own), own, read(body, ENGINE))


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
@pytest.mark.parametrize(
    ("request_", "foils"),
    [
        ({}, [{"temperature": 0.4}, {"top_p": 0.7}, {"top_k": 40}]),
        ({"temperature": 0.6, "top_p": 0.8, "presence_penalty": 1.0}, [{"presence_penalty": 0}]),
        ({"top_k": 2, "options": {"temperature": 0}}, [{"top_k": 2}, {"temperature": 0}]),
    ],
    ids=["nothing stated", "its own names", "other names"],
)
def test_the_openai_routes(server, tuned, route, request_, foils):
    is_chat = "chat" in route
    asked = {"messages": [{"role": "user", "content": PETS}]} if is_chat else {"prompt": PETS}
    body = {"model": tuned, "max_tokens": 1} | asked | request_
    drawn = {}
    for seed in SEEDS:
        (choice,) = server.post(route, body | {"seed": seed}).json()["choices"]
        drawn[seed] = choice["message"]["content"] if is_chat else choice["text"]
    settings = read(curl(route, body), ENGINE, base=read(modelfile(PARAMETERS), ENGINE))
    assert misses(settings, PETS, drawn) == {}
    for foil in foils:
        assert misses(read(foil, ENGINE, base=settings), PETS, drawn)


@pytest.mark.parametrize("way", ["show", "show --parameters", "show --modelfile", "/api/show"])
def test_a_report_reads_back(server, tuned, way):
    if way == "/api/show":
        text = server.post(way, {"model": tuned}).text
    else:
        text = server.run("ollama", *way.split(), tuned)
    assert (read(text).engine, read(text).stated) == ("ollama", PARAMETERS)
    assert_draws(server, {"model": tuned, "prompt": PETS}, read(text, ENGINE), llama_cpp())


@pytest.mark.parametrize(
    ("engine", "stated"),
    [
        ("llama.cpp", {}),
        ("llama.cpp", {"temperature": 1.4, "typical_p": 0.7, "presence_penalty": 0.5}),
        ("llama-cpp-python", {"temperature": 1.2, "top_k": 15}),
        ("transformers", {"do_sample": True, "temperature": 0.7}),
        ("transformers", {"do_sample": True, "top_p": 0.8, "repetition_penalty": 1.2}),
        ("vllm", {"top_k": 30, "min_p": 0.2}),
        ("mlx-lm", {"temp": 1.5, "top_k": 6, "repetition_penalty": 1.02}),
        ("ollama", {}),
    ],
    ids=str,
)
def test_converted_settings(server, engine, stated):
    source = read(stated, engine)
    conversion = ls.convert(source, ENGINE)
    assert conversion.differences == []
    model = create(server, f"FROM plain\n{conversion.text}")
    assert_draws(server, {"model": model, "prompt": PETS}, source, llama_cpp())


@pytest.mark.parametrize(
    ("engine", "stated"),
    [("transformers", {}), ("transformers", {"repetition_penalty": 1.02}), ("vllm", GREEDY)],
    ids=str,
)
def test_converted_greedy_settings(server, engine, stated):
    source = read(stated, engine)
    conversion = ls.convert(source, ENGINE)
    assert conversion.differences == []
    model = create(server, f"FROM plain\n{conversion.text}")
    assert_writes(server, {"model": model, "prompt": PETS}, source, read(GREEDY, ENGINE))
