"""Usage: python -m scripts.cuts_picture OUT.png. Draws what each cut keeps of real logits."""

import sys
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch

import logitsieve as ls
from benchmarks.data import model_and_tokenizer

PROMPTS = ("The capital of France is", "She opened the door and saw a")
CUTS = ls.parse(
    "TopK(40) | TopP(0.95) | MinP(0.05) | TopA(0.2) | Epsilon(0.0003) | Eta(0.0003) | PLess()"
    "| TopNSigma(1) | TailFree(0.95) | TopH(0.4) | Typical(0.95) | Typical(0.2) | Mirostat(5)"
    "| XTC(0.02)"
)
INK, FILL = "#1f2933", "#3572b0"


def draw_column(curve: Any, bars: Any, prompt: str) -> None:
    model, tokenizer = model_and_tokenizer()
    with torch.inference_mode():
        logits = model(torch.tensor([tokenizer.encode(prompt)])).logits[0, -1].double().numpy()
    order = np.argsort(-logits, kind="stable")
    probs = ls.probs(logits, "", backend="reference")[order]
    edges = np.arange(1, len(order) + 2)  # The token of rank r spans r to r + 1.
    curve.stairs(100 * probs, edges, color=INK, fill=True)
    curve.set(xscale="log", xlim=(1, 30 * edges[-1]), title=f"“{prompt} …”")
    for index, cut in enumerate(CUTS):
        kept = np.flatnonzero(ls.probs(logits, cut, backend="reference")[order])
        bars.barh(index, len(kept), left=kept[0] + 1, color=FILL, height=0.62)
        label = f"  {len(kept):,} kept, {probs[kept].sum():.0%}"
        bars.text(kept[-1] + 2, index, label, va="center", fontsize=8.5, color=INK)
    ticks = [1, 10, 100, 1000, 10_000]
    bars.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    bars.set_xticks([], minor=True)
    bars.set_xlabel("tokens, likeliest first")
    for axes in (curve, bars):
        axes.spines[["top", "right"]].set_visible(False)


def main(path: str) -> None:
    figure, axes = plt.subplots(
        2, 2, figsize=(10, 5.8), sharex=True, sharey="row", height_ratios=(1, 3.6), layout="tight"
    )
    for column, prompt in enumerate(PROMPTS):
        draw_column(*axes[:, column], prompt)
    axes[0, 0].set_ylabel("probability, %")
    axes[1, 0].set_yticks(range(len(CUTS)), map(str, CUTS), family="monospace", fontsize=9)
    axes[1, 0].invert_yaxis()
    figure.savefig(path, dpi=130, metadata={"Software": None})


if __name__ == "__main__":
    main(sys.argv[1])
