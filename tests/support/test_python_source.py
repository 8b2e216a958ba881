"""Each reader of Python text, in a process that does other things meanwhile."""

import ast
import gc
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import logitsieve as ls
from logitsieve.generation.phrase_lists import read_phrase_list
from logitsieve.playground.own_code import read_own_code

IDS = list(range(300))
BIAS = dict.fromkeys(IDS, 1.0)
# Python warns of this escape.
WORDS = f"[{', '.join(repr(f'w{n}') for n in IDS)}, 'a\\d']"
READERS = {
    "chain": lambda: ls.parse(f"LogitBias({BIAS}) | DRY(0.8, breakers=['a\\d'])"),
    "settings": lambda: ls.parse_settings(f"w = {WORDS}\nSamplingParams(top_k=4)").chain,
    "phrases": lambda: read_phrase_list(WORDS, "the list"),
    "program": lambda: read_own_code(f"w = {WORDS}\nchain = ls.TopK(4)"),
}
each_reader = pytest.mark.parametrize("read", READERS.values(), ids=READERS)


@each_reader
def test_a_parse_elsewhere_cannot_interrupt(read):
    # A collection is where another thread gets its turn in the middle of `ast.parse`.
    def parse_elsewhere(phase, info):
        ast.parse("1")

    expected, thresholds = read(), gc.get_threshold()
    gc.callbacks.append(parse_elsewhere)
    gc.set_threshold(100, 1000, 1000)
    try:
        assert read() == expected
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(parse_elsewhere)


@each_reader
def test_threads_silence_only_the_warnings_of_the_text(read):
    expected, interval = read(), sys.getswitchinterval()
    with warnings.catch_warnings(action="error"):
        sys.setswitchinterval(1e-5)
        try:
            with ThreadPoolExecutor(4) as pool:
                assert list(pool.map(lambda _: read(), range(40))) == [expected] * 40
        finally:
            sys.setswitchinterval(interval)
        assert gc.isenabled()
        with pytest.raises(SyntaxError, match="invalid escape"):
            ast.parse(WORDS)


def test_the_collector_stays_as_it_was():
    with pytest.raises(ValueError, match="never closed"):
        ls.parse("TopK(")
    assert gc.isenabled()
    gc.disable()
    try:
        assert ls.parse("TopK(3)") == ls.Chain([ls.TopK(3)])
        assert not gc.isenabled()
    finally:
        gc.enable()
