"""`Head.from_model` gives the model's logits, or refuses."""

import architectures
import pytest
import torch
import transformers

import logitsieve as ls

IDS = torch.tensor([[5, 9, 30, 7, 11, 60]])
USUAL = {
    "gpt2": {},
    "gptj": {},
    "gemma2": {"final_logit_softcapping": 3.0},
    "granite": {"logits_scaling": 3.0},
    "cohere": {},
    "minicpm3": {"dim_model_base": 24},
    "inkling2_text": {"unpadded_vocab_size": 200},
}
# Their heads are more than one linear layer.
REFUSED = """bert big_bird camembert data2vec-text dory electra ernie megatron-bert
    modernbert-decoder prophetnet rembert roberta roberta-prelayernorm roc_bert roformer
    xlm-roberta xlm-roberta-xl xmod""".split()


def build(kind, **settings):
    config = architectures.tiny_config(transformers.CONFIG_MAPPING[kind], kind, **settings)
    is_vision = kind in architectures.VISION
    auto = (
        transformers.AutoModelForImageTextToText if is_vision else transformers.AutoModelForCausalLM
    )
    torch.manual_seed(0)
    return auto.from_config(config).float().eval()


def assert_reproduces(model, head, tolerance=1e-4):
    output = model(IDS, output_hidden_states=True, use_cache=False)
    hidden = output.hidden_states[-1]
    if hidden.shape != (*IDS.shape, head.weight.shape[1]):  # As for Gemma 3n and Reformer.
        hidden = model.base_model(IDS).last_hidden_state
    found = ls.score(hidden, IDS, "", head=head)
    expected = ls.score(output.logits, IDS, "")
    for name in ("logprob", "entropy"):
        torch.testing.assert_close(
            getattr(found, name), getattr(expected, name), atol=tolerance, rtol=0
        )
    return found, expected


@pytest.mark.parametrize("kind", USUAL)
def test_it_has_the_models_logits_and_gradients_even_after_an_update(kind):
    model = build(kind, **USUAL[kind]).train()
    model.get_output_embeddings().eval()
    modes = [module.training for module in model.modules()]
    with torch.no_grad():
        head = ls.Head.from_model(model)
    assert [module.training for module in model.modules()] == modes
    optimizer = torch.optim.SGD(model.eval().parameters(), 0.01)
    for _ in range(2):
        gradients = []
        for scored in assert_reproduces(model, head):
            optimizer.zero_grad()
            scored.logprob.sum().backward(retain_graph=True)
            gradients.append([one.grad for one in model.parameters()])
        torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
        optimizer.step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_it_finds_a_cap_that_small_logits_hide_and_ignores_a_name_that_the_model_ignores(dtype):
    capped, plain = build("gemma2", initializer_range=1e-4).to(dtype), build("llama").to(dtype)
    plain.config.final_logit_softcapping, plain.config.logit_scale = 5.0, 2.0
    with torch.inference_mode(), torch.autocast("cpu", enabled=dtype == torch.float32):
        heads = [ls.Head.from_model(one) for one in (capped, plain)]
    assert [(head.scale, head.softcap) for head in heads] == [(1, 30), (1, None)]
    assert heads[0].weight is capped.lm_head.weight
    assert repr(heads[0]) == f"<Head {len(architectures.WORDS)} x 64, {dtype}, softcap 30>"


@pytest.mark.slow
@pytest.mark.parametrize("kind", architectures.KINDS)
def test_every_architecture(kind):
    model = build(kind)
    if kind in REFUSED:
        with pytest.raises(ValueError, match="a Head cannot reproduce"):
            ls.Head.from_model(model)
    else:
        assert_reproduces(model, ls.Head.from_model(model), 1e-3)


class NewAdapter(torch.nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.low_rank = torch.nn.Parameter(torch.zeros_like(self.weight))

    def forward(self, hidden):
        return super().forward(hidden) + hidden @ self.low_rank.T


class Normalised(torch.nn.Linear):
    def forward(self, hidden):
        return hidden @ torch.nn.functional.normalize(self.weight).T


def wrapped(model):
    model.lm_head = torch.nn.ModuleDict({"base_layer": model.lm_head})


def after(change):
    def hook(module, given, output):
        output.logits = change(output.logits)

    return lambda model: model.register_forward_hook(hook)


LEARNED = torch.ones((), requires_grad=True)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (wrapped, "has an adapter"),
        (lambda model: setattr(model, "lm_head", NewAdapter(32, 300)), "parameter, low_rank"),
        (lambda model: setattr(model, "lm_head", Normalised(32, 300)), "does not compute"),
        (lambda model: setattr(model, "lm_head", torch.nn.Sequential(model.lm_head)), "Sequential"),
        (lambda model: torch.nn.utils.parametrizations.weight_norm(model.lm_head), "parametriz"),
        (lambda model: model.lm_head.register_forward_hook(lambda *_: None), "has a hook"),
        (after(lambda logits: logits.clamp(-50, 50)), "in another way"),
        (after(lambda logits: logits.index_fill(-1, torch.tensor(9), -1e9)), "in another way"),
        (after(lambda logits: logits * LEARNED), "a parameter acts on the logits"),
    ],
)
def test_what_it_cannot_reproduce_is_refused(change, words, make_model):
    change(model := make_model())
    with pytest.raises(ValueError, match=f"logits of this LlamaForCausalLM, since .*{words}"):
        ls.Head.from_model(model)


def test_a_head_with_a_hidden_layer_and_a_bare_module_are_refused():
    with pytest.raises(ValueError, match="transforms the last hidden states"):
        ls.Head.from_model(build("roberta"))
    with pytest.raises(TypeError, match="takes a transformers model, not Linear"):
        ls.Head.from_model(torch.nn.Linear(2, 3))
