"""Starting llama-server and Ollama on loopback, and the model's logits to compare them with."""

import contextlib
import functools
import json
import os
import shlex
import signal
import socket
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import torch

import logitsieve as ls
from benchmarks import data

CONTEXT = 512
SECONDS = 120

# Each leaves the model many likely tokens, of which some are in the prompt already.
PETS = (
    "My cat likes fish. My dog likes bones.\nMy bird likes seeds. My cat likes milk, and my dog "
    "likes"
)
# Its first line, which the last one echoes, is more than 64 tokens back.
KEEPER = (
    "Log of the keeper: at dawn we saw a ship, at noon we saw some gulls, and at dusk we saw the "
    "lights of a town.\nThen came three days of fog. Nobody rang, nothing moved, my brother slept "
    "by his stove, our bread ran low, and I mended nets until my fingers bled. On Friday it "
    "cleared from north to south, so I climbed all ninety steps with oil, rags, and tea.\n"
    "Log of the keeper: at last we saw"
)

# With a float32 cache and plain attention, its logits are transformers' but for rounding.
_LLAMA_FLAGS = f"-fa off -ctk f32 -ctv f32 -c {CONTEXT} -np 1 -t 1 --offline --no-warmup --fit off"


class ExitedError(RuntimeError):
    """A server ended before it answered. The message is its log."""


@dataclass
class Server:
    client: httpx.Client
    folder: Path
    environment: dict

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def log_with(self, word, start):
        """The log from some offset on. Another thread writes it, so a word may be late."""
        for _ in _a_while():
            if word in (text := self.log[start:]):
                return text
        raise TimeoutError(self.log[start:])

    def get(self, route):
        return _checked(self.client.get(route))

    def post(self, route, body):
        return _checked(self.client.post(route, json=body))

    def run(self, program, *arguments):
        command = [_installed(program), *arguments]
        options = {"cwd": self.folder, "env": self.environment, "timeout": SECONDS}
        result = subprocess.run(command, capture_output=True, text=True, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout


def _installed(program):
    """Where `make test-servers` puts it."""
    return Path(__file__).parents[2] / ".venv" / program / "bin" / program


def _checked(reply):
    assert reply.is_success, f"status {reply.status_code}: {reply.text}"
    return reply


def _a_while():
    deadline = time.monotonic() + SECONDS
    while time.monotonic() < deadline:
        yield
        time.sleep(0.05)


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def _serving(command, variables, port, health, folder):
    """The folder is its home, and it inherits no variables, so no setting of yours reaches it."""
    environment = {"HOME": str(folder), "PATH": os.defpath, "OMP_NUM_THREADS": "1"} | variables
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            [_installed(command[0]), *command[1:]],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        address = f"http://127.0.0.1:{port}"
        with httpx.Client(base_url=address, timeout=SECONDS, trust_env=False) as client:
            server = Server(client, folder, environment)
            _wait_for(server, process, health)
            yield server
    finally:
        with contextlib.suppress(ProcessLookupError):  # The group holds any runners that it began.
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _wait_for(server, process, health):
    for _ in _a_while():
        if process.poll() is not None:
            raise ExitedError(server.log)
        with contextlib.suppress(httpx.TransportError):
            if server.client.get(health).is_success:
                return
    raise TimeoutError(server.log)


def llama_server(folder, flags=(), variables=None, model="model.gguf"):
    """With no model, it is a router, which starts a server for each model that it is asked for."""
    port = _free_port()
    _link_model(folder)
    command = ["llama-server", "--host", "127.0.0.1", "--port", str(port), *_LLAMA_FLAGS.split()]
    command += [*(["-m", model] if model else []), *flags]
    return _serving(command, variables or {}, port, "/health", folder)


def ollama(folder):
    port = _free_port()
    _link_model(folder)
    variables = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    variables |= {"OLLAMA_FLASH_ATTENTION": "0"}  # It would add up in float16.
    variables |= {"OLLAMA_MAX_LOADED_MODELS": "1", "OLLAMA_CONTEXT_LENGTH": str(CONTEXT)}
    return _serving(["ollama", "serve"], variables, port, "/api/version", folder)


def _link_model(folder):
    if not (link := folder / "model.gguf").exists():
        link.symlink_to(data.model_as_gguf())


def tokenizer():
    return data.model_and_tokenizer()[1]


@functools.cache
def logits_after(tokens):
    model, _ = data.model_and_tokenizer()
    with torch.inference_mode():
        return model(torch.tensor([tokens]), logits_to_keep=1).logits[0, -1].numpy()


def our_probs(settings, prompt, generated=()):
    """What some settings or a chain draw from, given transformers' logits."""
    row = logits_after((*prompt, *generated))
    return ls.probs(row, getattr(settings, "chain", settings), prompt=prompt, generated=generated)


def read(source, engine=None, **options):
    return ls.parse_settings(source, engine, tokenizer=tokenizer(), **options)


def curl(route, body):
    """The text of a command, for us to read. It is never run."""
    return f"curl http://127.0.0.1:8080{route} -d {shlex.quote(json.dumps(body))}"


def tokens_of(text):
    return tuple(tokenizer().encode(text))
