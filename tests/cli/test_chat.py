"""The options that `generate` and `chat` share, and `chat`'s commands."""

import json
import sys

import pexpect
import pytest
from typer.testing import CliRunner

import logitsieve as ls
from logitsieve.cli import app

LETTERS = f"Allow({list(range(65, 91))})"
"""The ids of a to z, so that a reply is the same tokens when it is read back."""
SLOW = """
import time
import logitsieve as ls

class Slow(ls.Stage):
    def apply(self, logits, context):
        time.sleep(0.15)
        return logits
"""


@pytest.fixture
def run(model_folder):
    def call(command, *arguments, lines=None, piped=None):
        common = ["--model", model_folder, "--chain", LETTERS, "--seed", 7, "--max-tokens", 6]
        words = list(map(str, [command, *common, *arguments]))
        text = piped if lines is None else "".join(f"{line}\n" for line in lines)
        return CliRunner().invoke(app, words, text, catch_exceptions=False)

    return call


@pytest.fixture
def answer(tiny):
    def write(*turns, chain=LETTERS, seed=7, **options):
        messages = [
            {"role": "user", "content": text} for text in turns
        ]  # The template has no roles.
        return ls.generate(tiny, messages, chain, seed, 6, **options).text

    return write


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_both_commands_take_the_options(run, answer, command, model_folder, tmp_path):
    def text(*flags):
        arguments = ["Hi"] * (command == "generate")
        return run(command, *arguments, *flags, lines=["Hi"]).stdout.removesuffix("\n")

    plain = answer("Hi")
    assert text() == text("--draft", "lookup") == text("--draft", model_folder) == plain
    assert text("--system", "The sea is dark.") == answer("The sea is dark.", "Hi") != plain
    assert text("--stop", "?", "--stop", plain[3:5]) == plain[: plain.find(plain[3:5])]
    assert text("--avoid", f"*{plain[2]}*") == answer("Hi", avoid=f"*{plain[2]}*") != plain
    (tmp_path / "schema.json").write_text('{"type": "boolean"}', encoding="utf-8-sig")
    for schema in ('{"type": "boolean"}', tmp_path / "schema.json"):
        assert isinstance(json.loads(text("--schema", schema)), bool)


@pytest.mark.parametrize(
    "form", ["{}\n{}", "\ufeff{}\r\n\r\n  {} \r\n", '"{}"\r"{}"', '[\n "{}",\n "{}"\n]']
)
def test_a_file_of_phrases_as_people_save_it(run, answer, tmp_path, form):
    phrases = [f"*{letter}*" for letter in answer("Hi")[:2]]
    (tmp_path / "slop.txt").write_bytes(form.format(*map(str.upper, phrases)).encode())
    result = run("generate", "Hi", "--avoid-file", tmp_path / "slop.txt")
    assert result.stdout == answer("Hi", avoid=phrases) + "\n"
    assert "2 phrases to avoid" in result.stderr


@pytest.mark.parametrize(
    ("flag", "content", "words"),
    [
        ("--avoid-file", b"\n \n", "has no phrases"),
        ("--avoid-file", "word".encode("utf-16"), "save it as UTF-8"),
        ("--avoid-file", "word".encode("utf-16-le"), "save it as UTF-8"),
        ("--avoid-file", b'[["word", 0.5]]', "plain list of strings"),
        ("--avoid-file", b"x" * (2**23 + 1), "over the limit"),
        ("--avoid-file", b"delve\nrealm\ttapestry", "line 2"),
        ("--schema", b'{"city": "string"}', "would allow any JSON"),
        ("--schema", b"[]", "must hold a JSON schema"),
        ("--schema", b"{", "not valid JSON"),
        ("--schema", b"[" * 100_000, "not valid JSON"),
        ("--schema", b'{"type": 3}', "the schema cannot be used"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused(run, tmp_path, flag, content, words):
    (tmp_path / "file").write_bytes(content)
    result = run("generate", "Hi", flag, tmp_path / "file")
    assert (result.exit_code, result.stdout) == (1, "")
    assert words in result.stderr


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("command", ["chat", "generate -", "explain -"])
def test_a_pipe_must_be_utf_8(model_folder, command, encoding):
    words = [*command.split(), "--model", model_folder]
    result = CliRunner().invoke(app, words, "Caf\u00e9\r\nSo \u00e9\r\n".encode(encoding))
    assert (result.exit_code, result.stdout) == (1, "")
    assert "stdin is not UTF-8 text" in result.stderr


def test_a_pipe_can_have_a_byte_order_mark_and_a_bad_line(run, answer):
    assert run("generate", "-", piped="Hi".encode("utf-8-sig")).stdout == answer("Hi") + "\n"
    result = run("chat", piped=b"Caf\xe9\nHi\n")
    assert (result.exit_code, result.stdout.split()) == (1, [answer("Hi")])
    assert "line 1 of stdin" in result.stderr


def test_generate_says_what_it_could_not_do(run):
    assert "needs a chat template" in run("generate", "--system", "x", "--no-chat-template").stderr
    assert (
        "JSON is unfinished"
        in run("generate", "Hi", "--chain", "", "--schema", '{"const": "abcdefgh"}').stderr
    )


def test_a_chat_keeps_its_turns_and_its_cache(run, answer, model_runs):
    first = answer("Hi")
    second = answer("Hi", first, "/x")
    model_runs.clear()
    result = run("chat", lines=["\ufeffHi\r", "", "//x"])
    assert (result.exit_code, result.stdout.split()) == (0, [first, second])
    assert max(map(len, model_runs)) < len(f"User: Hi\nUser: {first}\nUser: /x\nAnswer:") - 5


def test_retry_undo_and_clear(run, answer):
    lines = [
        "Hi",
        "/retry",
        "/seed 8",
        "/RETRY",
        "So",
        "/undo",
        "/chain Allow([70, 71]) ",
        "/seed",
        "No",
    ]
    result = run("chat", lines=[*lines, "/clear", f"/chain {LETTERS}", "Hi", "/quit", "Hi"])
    first = answer("Hi", seed=8)
    expected = [answer("Hi"), answer("Hi", lane=1), first, answer("Hi", first, "So", seed=8)]
    expected += [answer("Hi", first, "No", chain="Allow([70, 71])", seed=8), first]
    assert result.stdout.split() == expected
    assert "chain: Allow([70, 71])\nseed: 8" in result.stderr


def test_why_explains_the_draw_that_was_made(run, answer):
    banned = answer("Hi")[2]
    text = answer("Hi", avoid=f"*{banned}*")
    result = run(
        "chat", "--avoid", f"*{banned}*", lines=["Hi", "/seed 1", f"/why {text[2:].upper()}"]
    )
    assert f'Token 3 of the reply, after "{text[:2]}"' in result.stdout
    assert f'Drew "{text[2]}"' in result.stdout
    assert "mask" in result.stdout


def test_why_follows_every_token_of_a_word(run):
    chain = "Ban(['sea']) | Allow([90])"
    shown = run("chat", "--chain", chain, lines=["Hi", "/why zzz"]).stdout
    assert [f"Token {n} of the reply" in shown for n in range(1, 5)] == [True, True, True, False]
    assert '"zzz" is 3 tokens, "z" + "z" + "z", and has a chance of 100.00%' in shown
    assert "Ban(['sea'])" in shown


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("/chian", "did you mean /chain?"),
        ("/chain TopQ(1)", "did you mean"),
        ("/chain Ban([999])", "Ban"),
        ("/chain Guidance(2)", "--negative-prompt"),
        ("/seed x", "a seed must be"),
        ("/undo 2", "takes nothing"),
        ("/why", "needs a word"),
        ("/why zebra", 'has no "zebra"'),
        ("z" * 99, "/undo and /clear make room"),
    ],
)
def test_a_mistake_changes_nothing(run, answer, line, words):
    result = run("chat", lines=["Hi", line, "So"])
    assert result.stdout.split() == [answer("Hi"), answer("Hi", answer("Hi"), "So")]
    assert (result.exit_code, words in result.stderr) == (1, True)


@pytest.mark.slow
def test_in_a_terminal(model_folder, tmp_path):
    (tmp_path / "slow.py").write_text(SLOW)
    options = ["--model", model_folder, "--plugin", str(tmp_path / "slow.py")]
    command = ["-m", "logitsieve", "chat", *options, "--chain", "Allow([90]) | Slow()"]
    with pexpect.spawn(sys.executable, command, timeout=120, encoding="utf-8") as chat:
        chat.expect("Ctrl.D ends.*>")
        chat.send("Hx\x7fi\r")  # With a backspace.
        chat.expect("zzz")
        chat.sendintr()
        chat.expect("stopped\r.*>")
        chat.send("junk\x03")  # This clears the line.
        chat.expect("junk.*\n.*>")
        chat.send("/why zz\r")
        chat.expect('Drew "z".*>')
        chat.send("/undo\r")
        chat.expect('took back "Hi".*>')
        chat.send("\x1b[A\r")  # The last line again.
        chat.expect("no reply yet.*>")
        chat.sendeof()
        chat.expect(pexpect.EOF)
    assert chat.exitstatus == 0
