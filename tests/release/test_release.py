"""What a release made still opens, and what was written against it still runs."""

import io
import json
import pickle
import pkgutil
from pathlib import Path

import pytest
import scenes

import logitsieve as ls

V1 = Path(__file__).with_name("v1")


def stored(name):
    return json.loads((V1 / f"{name}.json").read_text())


def unpickled(name):
    return pickle.loads((V1 / f"{name}.pickle").read_bytes())


def assert_holds(found, pinned):
    """Equal, except that a mapping may have gained keys, and processors round differently."""
    if isinstance(pinned, dict):
        for key, value in pinned.items():
            assert_holds(found[key], value)
    elif isinstance(pinned, list):
        for pair in zip(found, pinned, strict=True):
            assert_holds(*pair)
    else:
        assert found == (pytest.approx(pinned, rel=1e-5) if isinstance(pinned, float) else pinned)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("chain", stored("tokens"))
def test_a_seed_gives_the_same_tokens(chain, backend):
    pinned = stored("tokens")[chain]
    assert {dtype: scenes.tokens_of(chain, dtype, backend) for dtype in pinned} == pinned


@pytest.mark.parametrize("name", stored("samplers"))
@pytest.mark.parametrize("again", [False, True], ids=["as stored", "pickled again"])
def test_a_pickled_sampler_goes_on_and_back(name, again):
    sampler, rows = unpickled("samplers")[name]
    sampler = pickle.loads(pickle.dumps(sampler)) if again else sampler
    assert_holds(scenes.going_on(sampler, rows), stored("samplers")[name])


@pytest.mark.parametrize("name", stored("values"))
def test_other_pickles_open_whole(name):
    assert_holds(list(map(scenes.described, unpickled("values")[name])), stored("values")[name])


@pytest.mark.parametrize("name", stored("values"))
def test_they_pickle_again_naming_only_public_classes(name):
    named = set()

    class Watcher(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(name if module.startswith("logitsieve") else "Chain")
            return super().find_class(module, name)

    data = pickle.dumps([unpickled("values")[name], unpickled("samplers")])
    values, _ = Watcher(io.BytesIO(data)).load()
    assert named <= set(ls.__all__)
    assert_holds(list(map(scenes.described, values)), stored("values")[name])


def test_pickled_chains_and_their_text_draw_the_same_tokens():
    chains = zip(unpickled("values")["chains"], stored("values")["chains"], strict=True)
    for (chain, written), pinned in zip(chains, stored("tokens").values(), strict=True):
        assert ls.parse(written["text"]) == chain
        assert scenes.tokens_of(chain, "float32", "auto") == pinned["float32"]


@pytest.mark.parametrize("words", stored("outputs"))
def test_commands_print_the_same_json(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_holds(scenes.output_of(json.loads(words)), stored("outputs")[words])


def test_a_comparison_has_the_same_form(model_folder, tmp_path, monkeypatch):
    def form(value):  # The figures are the model's, and this model is another.
        if isinstance(value, dict):
            return {key: form(item) for key, item in value.items()}
        return list(map(form, value[:1])) if isinstance(value, list) else None

    monkeypatch.chdir(tmp_path)
    found, pinned = scenes.comparison(model_folder), stored("comparison")
    assert found["format"] == pinned["format"]
    assert_holds(form(found), form(pinned))


@pytest.mark.parametrize("path", stored("names"))
def test_a_public_name_takes_the_same_arguments(path):
    value, pinned = pkgutil.resolve_name(path), stored("names")[path]
    if pinned is None:
        return
    found = scenes.parameters_of(value)
    by_place = [one for one in pinned if one[1] != "KEYWORD_ONLY"]
    assert found[: len(by_place)] == by_place
    assert [one for one in pinned if one not in found] == []
    assert [one for one in found if one not in pinned and one[2] is None] == []


def test_a_moved_module_is_the_same_module():
    from logitsieve.converting.convert import convert

    assert ls.settings.converting.convert is ls.converting.convert is convert


def test_commands_take_the_same_flags():
    found = scenes.flags()
    for command, pinned in stored("flags").items():
        assert set(pinned) <= set(found[command])
