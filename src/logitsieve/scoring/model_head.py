"""Finds the head of a transformers model, and measures what the model does around it.

Each family names its scale and its soft cap in its own way, and a config can hold a name that the
model ignores. So no name is read. One forward pass has known values put in place of the linear
layer's output, and the logits show what became of them.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from logitsieve.scoring.head import check_plain_tensor

_TOKENS = 4
_TINY, _HUGE = 2.0**-20, 2.0**40
"""A soft cap leaves the first as it is, and takes the second to the cap."""


class _Pass(NamedTuple):
    hidden: Tensor
    """The model's last hidden states."""
    layer_input: Tensor
    layer_output: Tensor
    probe: Tensor
    """What the model got in place of `layer_output`."""
    logits: Tensor


class _MismatchError(Exception):
    pass


def measure(model: Any) -> tuple[Tensor, Tensor | None, float, float | None]:
    """The arguments of the model's `Head`."""
    if not hasattr(model, "get_output_embeddings"):
        raise TypeError(
            f"Head.from_model takes a transformers model, not {type(model).__name__}: "
            "unwrap it, or use Head(weight, bias)"
        )
    try:
        with (
            torch.enable_grad()
        ):  # It shows a parameter after the layer, and keeps a slice trained.
            return _measure(model, _linear_layer(model))
    except _MismatchError as error:
        raise ValueError(
            f"a Head cannot reproduce the logits of this {type(model).__name__}, since {error}. "
            "Give score the model's logits instead"
        ) from None


def _linear_layer(model: Any) -> Any:
    """A new adapter changes no logit yet, so the layer's form counts as well as its results."""
    if (layer := model.get_output_embeddings()) is None:
        raise _MismatchError("it has no output layer")
    if hasattr(layer, "base_layer") or hasattr(layer, "modules_to_save"):
        raise _MismatchError("its output layer has an adapter")
    if not isinstance(layer, torch.nn.Linear):
        raise _MismatchError(f"its output layer is a {type(layer).__name__}, not a torch.nn.Linear")
    for name, value in layer.named_parameters():
        if name not in ("weight", "bias"):
            raise _MismatchError(f"its output layer has another parameter, {name}")
        if not hasattr(value, "full_tensor") and type(value.data) is not Tensor:
            raise _MismatchError(f"its output layer's {name} is a {type(value).__name__}")
        check_plain_tensor(value, f"the output layer's {name}")
    if layer._forward_hooks or layer._forward_pre_hooks:
        raise _MismatchError("its output layer has a hook")
    return layer


def _measure(model: Any, layer: Any) -> tuple[Tensor, Tensor | None, float, float | None]:
    seen, weight, bias = _run(model, layer), layer.weight, layer.bias
    if seen.logits.requires_grad:
        raise _MismatchError("a parameter acts on the logits after its output layer")
    expected = linear(seen.layer_input.to(weight.dtype), weight, bias)
    if not _are_close(seen.layer_output, expected, expected.abs().max()):
        raise _MismatchError("its output layer does not compute hidden @ weight.T + bias")
    before = _factor_before(seen.hidden, seen.layer_input)
    if before != 1 and bias is not None:
        raise _MismatchError("it scales the hidden states, but not the bias")
    scale, softcap = _scale_and_softcap(seen.probe, seen.logits)
    if (size := seen.logits.shape[-1]) < len(weight):  # The model drops the rows that pad it.
        weight, bias = weight[:size], None if bias is None else bias[:size]
    return weight, bias, scale * before, softcap


def _run(model: Any, layer: Any) -> _Pass:
    calls, states = [], []

    def substitute(_: Any, given: tuple[Tensor, ...], output: Tensor) -> Tensor:
        exact = torch.float32 if output.is_mps else torch.float64
        probe = torch.linspace(-500, 500, output.numel(), dtype=exact, device=output.device)
        probe[:2] = probe.new_tensor([_TINY, _HUGE])
        calls.append((given[0].detach(), output.detach(), probe.view(output.shape)))
        return probe.view(output.shape).clone()

    def note_states(_: Any, given: Any, output: Any) -> None:
        if (found := getattr(output, "last_hidden_state", None)) is not None:
            states.append(found.detach())

    ids = torch.arange(1, _TOKENS + 1, device=model.device)[None]
    given = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    with _without_dropout(model), contextlib.ExitStack() as hooks:
        hooks.enter_context(layer.register_forward_hook(substitute))
        for module in model.modules():  # Families reach their backbone by different names.
            hooks.enter_context(module.register_forward_hook(note_states))
        logits = model(input_ids=ids, use_cache=False, return_dict=True, **given).logits
    if len(calls) != 1:
        raise _MismatchError(f"it calls its output layer {len(calls)} times in a forward pass")
    if not states:
        raise _MismatchError("no part of it returns a last_hidden_state")
    return _Pass(states[-1], *calls[0], logits)


@contextlib.contextmanager
def _without_dropout(model: Any) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _factor_before(hidden: Tensor, layer_input: Tensor) -> float:
    """What the model multiplies its last hidden states by, on their way to the layer."""
    if hidden.shape[-1] == layer_input.shape[-1] and hidden.shape[2:] == layer_input.shape[2:]:
        hidden = hidden[:, -layer_input.shape[1] :].to(layer_input.device)
        if torch.equal(hidden.to(layer_input.dtype), layer_input):
            return 1.0
        x, y = hidden.cpu().double(), layer_input.cpu().double()
        factor = float((x * y).sum() / (x * x).sum())
        if factor > 0 and _are_close(layer_input, hidden * factor, layer_input.abs()):
            return factor
    raise _MismatchError("it transforms the last hidden states before its output layer")


def _scale_and_softcap(probe: Tensor, logits: Tensor) -> tuple[float, float | None]:
    probe = probe[..., : logits.shape[-1]].to(logits.device)
    if probe.shape == logits.shape:
        digits = 12 if logits.dtype == torch.float64 else 7
        tiny, huge = logits.flatten()[:2].tolist()
        scale, cap = (float(f"{value:.{digits}g}") for value in (tiny / _TINY, huge))
        softcap = cap if 0 < cap < scale * _HUGE / 2 else None
        expected = probe * scale if softcap is None else (probe * scale / cap).tanh() * cap
        if scale > 0 and _are_close(logits, expected, expected.abs()):
            return scale, softcap
    raise _MismatchError("it changes the logits in another way than by a scale and a soft cap")


def _are_close(found: Tensor, expected: Tensor, size: Tensor) -> bool:
    """Whether they differ by no more than some roundings of numbers of this size."""
    types = [torch.finfo(one) for one in (found.dtype, expected.dtype, torch.float32)]
    slack = max(4 * max(one.eps for one in types), 1e-5) * size + max(one.tiny for one in types)
    return found.shape == expected.shape and bool(((found - expected).abs() <= slack).all())
