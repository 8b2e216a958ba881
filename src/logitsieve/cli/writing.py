"""Writing a reply to the terminal, for `generate` and `chat`."""

import threading

from logitsieve.cli.output import say
from logitsieve.generation.loop import Loop
from logitsieve.support.terminal import inert


def write(loop: Loop, explain: bool, stop: threading.Event | None = None) -> None:
    """Print the text as it comes, until it ends or `stop` is set."""
    if explain:
        loop.on_draw = lambda at: say(f"\n{loop.decoder.explain(at, loop.task.model.tokenizer)}")
    while not (loop.finish_reason or (stop and stop.is_set())):
        if piece := loop.step():
            print(inert(piece), end="", flush=True)
    print(flush=True)
    task = loop.task
    if loop.finish_reason == "length" and task.limit != task.max_tokens:
        say(f"stopped at the end of the model's context, {task.model.context_size:,} tokens")
    if loop.finish_reason and task.grammar and not loop.is_whole:
        cause = "a stop string" if loop.finish_reason == "stop" else "the limit on tokens"
        say(f"the JSON is unfinished, because of {cause}")
