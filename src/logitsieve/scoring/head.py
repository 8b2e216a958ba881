"""A model's output layer, from which `score` makes only the logits that it needs."""

from dataclasses import dataclass
from typing import Any

from logitsieve.core.arrays import is_tensor, wrong_type
from logitsieve.stages.parameters import Number
from logitsieve.support.late_import import import_whole
from logitsieve.support.torch_tracing import eager


@dataclass(frozen=True, eq=False, repr=False)
class Head:
    """The layer that turns hidden states into logits, for `score(hidden, ..., head=head)`.

    The logits are `softcap * tanh(scale * (hidden @ weight.T + bias) / softcap)`, where `hidden` is
    taken after the model's final norm. It holds the tensors and does not copy them, so it follows
    an optimiser's updates, and `score`'s gradients reach them.

    Args:
        weight: A torch tensor of shape `(V, D)`, as in `torch.nn.Linear`.
        bias: A tensor of shape `(V,)`, or None.
        scale: A finite number above 0.
        softcap: The bound on the logits' size, above 0. With None there is no `tanh`.

    Examples:
        >>> import torch
        >>> head = Head(torch.tensor([[2.0, 0.0], [1.0, 0.0], [0.0, 1.0]]))
        >>> hidden = torch.tensor([[1.0, 0.0]])
        >>> ls.score(hidden, [1], "TopK(2)", head=head, kept=[[0, 1]], raw=False).logprob
        tensor([-1.3133])
    """

    weight: Any
    bias: Any = None
    scale: float = 1.0
    softcap: float | None = None

    def __post_init__(self) -> None:
        check_plain_tensor(self.weight, "Head: weight")
        if self.weight.ndim != 2 or 0 in self.weight.shape:
            raise ValueError(
                f"Head: weight must have shape (V, D), not {tuple(self.weight.shape)}. "
                "If it is sharded, gather it first"
            )
        if self.bias is not None:
            check_plain_tensor(self.bias, "Head: bias")
            if self.bias.shape != self.weight.shape[:1] or self.bias.device != self.weight.device:
                raise ValueError(
                    f"Head: bias must have shape ({len(self.weight)},) and be on "
                    f"{self.weight.device}, not {tuple(self.bias.shape)} on {self.bias.device}"
                )
        positive = Number(0, above_low=True)
        for name in ("scale", "softcap")[: 1 + (self.softcap is not None)]:
            if is_tensor(value := getattr(self, name)):
                raise TypeError(f"Head: {name} must be a number, since it gets no gradient")
            object.__setattr__(self, name, positive.check(f"Head: {name}", value))

    @classmethod
    @eager
    def from_model(cls, model: Any) -> "Head":
        """Return the head of a transformers model, or raise if a `Head` cannot give its logits.

        It runs the model once on a few tokens, to measure the scale and the soft cap, and to check
        the formula against the model's logits. It refuses a head that has an adapter, a hook or
        quantised weights.

        Args:
            model: A transformers language model, which may be wrapped by PEFT.
        """
        return cls(*import_whole("logitsieve.scoring.model_head").measure(model))

    def __repr__(self) -> str:
        parts = [f"{' x '.join(map(str, self.weight.shape))}, {self.weight.dtype}"]
        parts += ["with a bias"] * (self.bias is not None)
        parts += [f"scale {self.scale:g}"] * (self.scale != 1)
        parts += [] if self.softcap is None else [f"softcap {self.softcap:g}"]
        return f"<Head {', '.join(parts)}>"


def check_plain_tensor(value: Any, name: str) -> None:
    if not is_tensor(value):
        raise TypeError(f"{name} must be a torch tensor, not {type(value).__name__}")
    if hasattr(value, "full_tensor"):
        raise TypeError(f"{name} is sharded, as a DTensor: pass its full_tensor()")
    if not value.is_floating_point() or value.itemsize < 2:
        raise wrong_type(name, value.dtype)
    if value.is_meta:
        raise ValueError(f"{name} is on the meta device, so it has no values")
