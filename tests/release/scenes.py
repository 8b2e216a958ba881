"""What is done to a release to pin it, and to today's code to compare the two."""

import importlib
import inspect
import json
import warnings

import ml_dtypes
import numpy as np
import typer.main
from typer.testing import CliRunner

import logitsieve as ls
from logitsieve.cli import app
from logitsieve.stages.base import STAGES

VOCABULARY = 1500
DTYPES = {
    "float64": np.float64,
    "float32": np.float32,
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
}
PUBLIC_MODULES = [
    "logitsieve",
    "logitsieve.classic",
    "logitsieve.adapters.sharded",
    "logitsieve.adapters.transformers",
]
MADE_ONLY_BY_US = {"Audit", "Conversion", "Explanation", "Model", "Reply", "Settings"}

# Every released stage, and every option.
CHAINS = [
    "",
    "Temperature(1.3)",
    "Temperature(0)",
    "DynamicTemperature(0.5, 1.5, exponent=2)",
    "Greedy()",
    "TopK(40)",
    "TopK(3, min_keep=5, ties='keep')",
    "TopP(0.9)",
    "TopP(0.3, min_keep=4, ties='keep', strict=True)",
    "TailFree(0.99, min_keep=2)",
    "XTC(0.05, 0.5)",
    "XTC(0.02, min_keep=2, strict=True, exempt=[3]) | XTC(0.05, 0.3)",
    "MinP(0.05)",
    "TopA(0.2)",
    "Epsilon(0.003)",
    "TopNSigma(1.5)",
    "PLess()",
    "PLess(norm=True, min_keep=3)",
    "Typical(0.7)",
    "Typical(0.5, top_k=20, ties='keep', strict=True)",
    "Eta(0.003)",
    "TopH(0.6, candidates=50)",
    "Mirostat(4)",
    "Mirostat(4, eta=0.3, version=1)",
    "MinP(0.01) | AdaptiveP(0.1, decay=0.5)",
    "RepetitionPenalty(1.5)",
    "RepetitionPenalty(1.5, window=4, history='generated', exempt=[1])",
    "FrequencyPenalty(0.7)",
    "PresencePenalty(1.5, window=8, history='all')",
    "DRY(2, allowed_length=1, breakers=[4, (2, 3)])",
    "NoRepeatNGram(2)",
    "LogitBias({1: 2.5, 2: -inf, (1, 3): 4})",
    "Ban([0, (1, 2)], until=9, history='generated', count_prompt=True)",
    "Allow([1, 5, 700, 1499])",
    "Guidance(1.5)",
    "RepetitionPenalty(1.1) | TopK(40) | TopP(0.95) | MinP(0.05) | Temperature(0.8)",
    "Smoothing(0.3, curve=2)",
    "XTC(0.02, ties='keep')",
    "RepetitionPenalty(1.5, window=4, slope=0.5)",
    "RepetitionPenalty(1.5, window=2, decay=6)",
]
STATEFUL = "DRY(2) | FrequencyPenalty(0.3) | XTC(0.1, 0.5) | Mirostat(5) | AdaptiveP(0.3)"
SETTINGS = [
    "llama-cli --temp 0 --repeat-penalty 1.1",
    "llama-server --top-k 1 --mirostat 2 --dry-multiplier 0.8 --logit-bias 5-1",
    "FROM x\nPARAMETER temperature 0.6\nPARAMETER top_k 20",
    '{"do_sample": true, "top_p": 0.9, "repetition_penalty": 1.05, "transformers_version": "4"}',
]
COMMANDS = [
    *(["audit", text, "--json"] for text in [*SETTINGS, "TopK(40) | TopP(0.02)"]),
    *(["convert", "TopK(9) | Temperature(0.5)", "--to", to] for to in ("transformers", "vllm")),
    ["explain", "--logits", "named.json", "--seed", "7", "--token", "our", "--json"],
]


def logits(step, rows=None, dtype="float32"):
    """A formula, since NumPy does not promise that a seed's random numbers stay the same."""
    ids = np.arange(VOCABULARY)
    shifts = np.arange(rows or 1)[:, None] + step
    table = np.round(np.cos(ids * 1.7 + shifts) * 1.5 - 1.2 * np.log(ids + 1) + 6, 3)
    return (table if rows else table[0]).astype(DTYPES[dtype])


def write(sampler, steps, rows=None):
    """Go on for some steps. Gives the tokens of each."""
    tokens = []
    for _ in range(steps):
        given = logits(sampler.step, rows), logits(sampler.step + 9, rows)
        tokens.append(np.asarray(sampler(given[0], negative=given[1])).tolist())
    return tokens


def tokens_of(chain, dtype, backend):
    sampler = ls.Sampler(chain, seed=[7, 2**64 - 1], prompt=[1, 2, 3, 1], backend=backend)
    for step in range(12):
        sampler(logits(step, 2, dtype), negative=logits(step + 9, 2, dtype))
    return sampler.generated


def samplers():
    """By name: a sampler with some kind of state, and how many rows it takes."""
    found = {
        "new": (ls.Sampler(STATEFUL, seed=1, prompt=[5, 6]), None),
        "plain": (ls.Sampler("TopP(0.9)", seed=2**63 + 5), None),
        "one row": (ls.Sampler(STATEFUL, seed=2, lane=3, prompt=[5, 6]), None),
        "a batch of one": (ls.Sampler("Mirostat(3, version=1)", seed=3), 1),
        "lanes": (ls.Sampler(STATEFUL, seed=4, backend="reference"), 3),
        "a chain for each row": (
            ls.Sampler(
                [STATEFUL, "TopK(5)", "Mirostat(2)"],
                seed=[5, 6, 2**64 - 1],
                lane=[2, 0, 1],
                prompt=[[1], [], [2, 3]],
                backend="cpu",
            ),
            3,
        ),
        "a long history": (
            ls.Sampler("DRY(0.5) | RepetitionPenalty(1.2)", seed=7, prompt=np.arange(1100) % 9),
            None,
        ),
        "a flagged row": (ls.Sampler(STATEFUL, seed=8, on_invalid="flag"), 2),
        "accepted and rewound": (ls.Sampler(STATEFUL, seed=9), None),
        "rewound to the start": (ls.Sampler(STATEFUL, seed=10), 2),
    }
    for name, (sampler, rows) in found.items():
        write(sampler, 0 if name == "new" else 5, rows)
    flagged, accepted = found["a flagged row"][0], found["accepted and rewound"][0]
    for bad_row in (0, 0, 1):
        flagged(np.where(np.arange(2)[:, None] == bad_row, np.nan, logits(0, 2)))
    write(flagged, 1, 2)
    accepted.accept(4)
    accepted.accept(0, logits(3))
    write(accepted, 3)
    accepted.rewind(2)
    found["rewound to the start"][0].rewind(5)
    return found


def standing(sampler):
    return as_json(
        {
            "chain": repr(sampler.chain),
            "seed": sampler.seed,
            "step": sampler.step,
            "generated": sampler.generated,
            "state": sampler.state,
        }
    )


def going_on(sampler, rows):
    """Where a sampler stands, what it writes next, and each point that it can go back to."""
    story = [standing(sampler), write(sampler, 4, rows)]
    while sampler.step:
        sampler.rewind()
        story.append(standing(sampler))
    return [*story, write(sampler, 2, rows)]


def values():
    """By name: the other things that people pickle."""
    with warnings.catch_warnings(action="ignore"):
        settings = [ls.parse_settings(text) for text in SETTINGS]
    texts = [f"<{token}>" for token in range(VOCABULARY)]
    mask = np.arange(VOCABULARY) != 1
    return {
        "chains": [ls.parse(text) for text in CHAINS],
        "stages that name text": [ls.Ban(["delve", 5]), ls.DRY(0.8, breakers=["\n"])],
        "settings": settings,
        "audits": [ls.audit(one) for one in settings],
        "explanations": [
            ls.explain(logits(0), STATEFUL, seed=7, generated=[0, 3], mask=mask, tokenizer=Words()),
            ls.explain(logits(1), "TopP(0.5)", seed=8, tokenizer=dict(enumerate(texts))),
        ],
        "draws": [
            ls.draw(logits(0, 2), STATEFUL, seed=7, top=2),
            ls.draw(logits(0, 2), "Mirostat(3)", seed=7, backend="gpu", on_invalid="flag"),
            ls.draw(logits(0), "TopK(4)", seed=7, kept=True),
        ],
        "scores": [ls.score(logits(0, 3), [0, 1, 2], "TopK(9) | Temperature(0.5)")],
        "verified drafts": [ls.verify(logits(0, 3), [0, 1], STATEFUL, seed=7)],
        "conversions": [ls.convert("TopK(9) | Temperature(0.5)", "vllm")],
    }


class Words:
    def __len__(self):
        return VOCABULARY

    def encode(self, text, add_special_tokens=False):
        return [0]

    def decode(self, ids):
        return "".join(f" w{token}" for token in ids)


def described(value):
    """What can be read from one of `values`, or done with it."""
    if isinstance(value, ls.Settings):
        fields = {"engine": value.engine, "stated": value.stated, "values": value.values}
        fields |= {"chain": str(value.chain), "verdict": ls.audit(value).verdict}
    elif isinstance(value, ls.Explanation):
        fields = value.to_dict(include=[1, 700])
    elif isinstance(value, ls.Audit):
        fields = value.to_dict()
    elif isinstance(value, ls.Conversion):
        fields = {"text": value.text, "differences": value.differences}
    elif isinstance(value, ls.Draw | ls.Scored | ls.Verified):
        fields = {name: np.asarray(field).tolist() for name, field in vars(value).items()}
        fields |= {"state": list(value.state)} if hasattr(value, "state") else {}
    else:
        fields = {"text": str(value)}
    return as_json(fields)


def as_json(value):
    return json.loads(json.dumps(value))


def output_of(words):
    """The JSON that a command prints. It writes a file in the current folder."""
    with open("named.json", "w") as file:  # noqa: PTH123
        json.dump({"the": 4, "a": 3, "our": 2, "this": 1}, file)
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    return json.loads(result.stdout)


def comparison(model):
    with open("human.txt", "w") as file:  # noqa: PTH123
        file.write("\n\n".join(f"The lamp turns {n} times. The sea is dark." for n in range(20)))
    options = "--text human.txt --seed 3 --prompts 4 --max-tokens 12 --json --chain TopK(9)"
    return output_of(["compare", "--model", model, *options.split()])


def parameters_of(function):
    return [
        [one.name, one.kind.name, None if one.default is one.empty else repr(one.default)]
        for one in inspect.signature(function).parameters.values()
    ]


def names():
    """The parameters of each name that the API reference shows; None for what is not called."""
    found = {}
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in getattr(module, "__all__", None) or dir(module):
            value = getattr(module, name)
            if name.startswith("_") or not callable(value):
                continue
            path = f"{module.__name__}:{name}"
            found[path] = None if name in MADE_ONLY_BY_US else parameters_of(value)
            has_members = inspect.isclass(value) and name not in STAGES
            for member, own in vars(value).items() if has_members else ():
                if member == "__call__" or not member.startswith("_"):
                    is_method = inspect.isfunction(own)
                    found[f"{path}.{member}"] = parameters_of(own) if is_method else None
    return found


def flags():
    """For each command: its options, and its arguments by name."""
    group = typer.main.get_command(app)
    return {
        name: sorted(word for one in command.params for word in one.opts + one.secondary_opts)
        for name, command in ({"": group} | group.commands).items()
    }
