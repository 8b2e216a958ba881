"""A new built-in stage is one class. It works everywhere, and nothing assumes the best of it."""

import pickle
from typing import Annotated

import numpy as np
import pytest
import torch
from commands import run

import logitsieve as ls
from logitsieve.adapters.transformers import generate_kwargs
from logitsieve.backends import cpu, dispatch, host
from logitsieve.core.request import Request
from logitsieve.playground import controls
from logitsieve.settings.converting import convert
from logitsieve.stages.base import STAGES, Builtin, builtin
from logitsieve.stages.op import Kind, Op
from logitsieve.stages.parameters import Count, Exempt

LOGITS = np.float32([3, 2, 1, 0])


@builtin
class BanRecent(Builtin):
    """Remove the last `n` tokens generated."""

    n: Annotated[int, Count(1)]
    exempt: Exempt = ()

    def apply(self, logits, context):
        recent = np.setdiff1d(context.generated[-self.n :], self.exempt)
        return np.where(np.isin(np.arange(len(logits)), recent), -np.inf, logits)


@builtin
class Unheard(Builtin):
    """Its op has a rule that no kernel has."""

    kind: int

    def apply(self, logits, context):
        return np.where(logits > -np.inf, -logits, -np.inf)

    def lower(self):
        return [Op(Kind(self.kind), 99, a=0.5)]


NEW = {cls.__name__: STAGES.pop(cls.__name__) for cls in (BanRecent, Unheard)}


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    for name, cls in NEW.items():
        monkeypatch.setitem(STAGES, name, cls)


@pytest.mark.parametrize("logits", [LOGITS, torch.tensor(LOGITS).bfloat16()])
def test_it_draws_through_the_reference(logits):
    sampler = ls.Sampler("ban_recent(2) | Greedy()")
    assert [int(sampler(logits)) for _ in range(4)] == [0, 1, 2, 0]
    assert pickle.loads(pickle.dumps(sampler)).explain(logits).about(0).removed_by == "BanRecent(2)"
    chains = ["BanRecent(1) | Greedy()", "Greedy()", "Unheard(1) | Greedy()"]
    assert ls.draw(logits[None][[0, 0, 0]], chains, generated=[0]).token.tolist() == [1, 0, 3]


def test_what_it_returns_is_checked(monkeypatch):
    monkeypatch.setattr(BanRecent, "apply", lambda *_: np.zeros(4))
    assert ls.probs(LOGITS, "TopK(2) | BanRecent(1)").tolist() == [0.5, 0.5, 0, 0]


def test_its_ids_are_checked():
    with pytest.raises(ValueError, match="BanRecent holds the token id 9"):
        ls.sample(LOGITS, "BanRecent(1, exempt=[9])")


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize(
    ("text", "refusing"), [("BanRecent(1)", ["gpu"]), ("Unheard(1)", ["cpu", "gpu"])]
)
def test_a_fast_backend_never_passes_over_it(text, refusing):
    words = f"cannot run the stage {text[:-3]}"
    if "cpu" not in refusing:  # It calls the stage between its kernels.
        given = {"chain": f"TopK(3) | {text}", "generated": [int(np.argmax(LOGITS))]}
        found, expected = (ls.probs(LOGITS, **given, backend=one) for one in ("cpu", "reference"))
        assert found == pytest.approx(expected)
        assert found[np.argmax(LOGITS)] == 0
    for name in refusing:
        with pytest.raises(ValueError, match=f"the {name} backend {words}"):
            ls.sample(LOGITS, f"TopK(3) | {text}", backend=name)
    with pytest.raises(ValueError, match=words):
        ls.PreparedBatch(1, 4).set_row(0, text)
    on_a_gpu = torch.zeros(4).as_subclass(type("OnCard", (torch.Tensor,), {"is_cuda": True}))
    assert dispatch.backend_for(Request(on_a_gpu, text)) is host
    assert dispatch.backend_for(Request(on_a_gpu, "TopK(3)")) is not host


@pytest.mark.parametrize("kind", Kind)
@pytest.mark.parametrize("backend", ["cpu", "gpu"], indirect=True)
def test_a_kernel_that_is_given_an_unknown_rule_says_so(kind, backend, monkeypatch):
    module = cpu if backend == "cpu" else dispatch._load_gpu()
    monkeypatch.setattr(module, "RULES", module.RULES | {99})
    with pytest.raises(ValueError, match="no op for stage 2, Unheard"):
        ls.draw(LOGITS, ls.TopK(3) | Unheard(int(kind)), generated=[0], backend=backend)


@pytest.mark.parametrize(
    "chain", ["Greedy() | BanRecent(1)", "BanRecent(1) | Greedy()", "Greedy() | Unheard(1)"]
)
def test_audit_assumes_the_worst(chain):
    report = ls.audit(chain)
    assert (report.verdict, report.findings) == ("unknown", ())
    assert "cannot be expressed" in convert(ls.parse(chain), "vllm").differences[0]


def test_the_commands_the_playground_and_an_adapter_know_it(make_model, model_folder):
    assert "BanRecent(n, exempt=())" in run("stages").stdout
    assert controls.describe(BanRecent)["parameters"][0]["slider"]["min"] == 1
    assert run("generate", "--model", model_folder, "--chain", "BanRecent(5)").exit_code == 0
    kwargs = generate_kwargs("Allow([5, 6, 7]) | BanRecent(2)", seed=1)
    _, *tokens = make_model().generate(torch.tensor([[9]]), max_new_tokens=6, **kwargs)[0].tolist()
    assert sorted(tokens[:3]) == [5, 6, 7]
    assert tokens[3:] == tokens[:3]


def test_it_cannot_inherit_another_stages_ops():
    with pytest.raises(TypeError, match="would inherit the ops and the traits of TopK"):
        builtin(type("Wider", (ls.TopK,), {}))
