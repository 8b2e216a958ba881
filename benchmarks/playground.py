"""The playground on SmolLM2, in a real Chromium."""

import contextlib
import shutil
import subprocess
import sys
from collections.abc import Iterator
from urllib.parse import urlencode

import numpy as np
from playwright.sync_api import Page, sync_playwright

from benchmarks import data
from benchmarks.timing import table

TOKENS, MOVES = 511, 40  # The longest text that has a next token.
CHAINS = [
    "MinP(0.1) | Temperature(0.8)",
    "Typical(0.95) | Temperature(0.8)",
    "DRY(0.8, breakers=['\\n', ':']) | TopK(40) | TopP(0.95) | MinP(0.05) | Temperature(0.8)",
    "Temperature(0.8) | Mirostat(5)",
]

# From a slider's event until the frame after the new bars is painted.
_MOVE = """async (slider, value) => {
  const redrawn = new Promise((done) => new MutationObserver(done)
    .observe(document.querySelector(".bars"), { childList: true, subtree: true }));
  const start = performance.now();
  slider.value = value;
  slider.dispatchEvent(new Event("input"));
  await redrawn;
  await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  return performance.now() - start;
}"""


@contextlib.contextmanager
def playground_page() -> Iterator[Page]:
    command = [sys.executable, "-m", "logitsieve", "play", "--port", "0", "--no-browser"]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(server.terminate)
        chromium = stack.enter_context(sync_playwright()).chromium
        browser = chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(base_url=server.stdout.readline().strip())
        page.set_default_timeout(300_000)
        yield page


def show(page: Page, **state: str) -> None:
    page.goto("about:blank")
    page.goto(f"/#{urlencode(state)}")
    page.locator(".charts[aria-busy=false]").first.wait_for()


def playground() -> None:
    """From a slider's event to the painted frame. The target is 100 ms."""
    tokens = ".".join(map(str, data.text(TOKENS)))

    def line(page: Page, chain: str) -> list[object]:
        show(page, chain=chain, tokens=tokens, model=data.MODEL)
        page.wait_for_timeout(2000)
        slider = page.get_by_role("slider", name="Temperature t")
        times = [slider.evaluate(_MOVE, 0.9 + move / 100) for move in range(MOVES)]
        return [f"`{chain}`", f"{np.median(times):.0f}", f"{max(times):.0f}"]

    with playground_page() as page:
        header = ["Chain", "Median, ms", "Slowest, ms"]
        table("The playground's sliders", header, (line(page, chain) for chain in CHAINS))
