"""What a release made still opens, and what was written against it still runs."""

import io
import json
import pickle
import pkgutil
from pathlib import Path

import pytest
import scenes

import logitsieve as ls

RELEASES = sorted(Path(__file__).parent.glob("v*"))


def stored(release, name):
    return json.loads((release / f"{name}.json").read_text())


def unpickled(release, name):
    return pickle.loads((release / f"{name}.pickle").read_bytes())


def each(name):
    """Runs a test for each release, and for each key in that release's file."""
    cases = [(release, key) for release in RELEASES for key in stored(release, name)]
    ids = [f"{release.name}-{key}" for release, key in cases]
    return pytest.mark.parametrize(("release", "key"), cases, ids=ids)


every_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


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
@each("tokens")
def test_a_seed_gives_the_same_tokens(release, key, backend):
    pinned = stored(release, "tokens")[key]
    assert {dtype: scenes.tokens_of(key, dtype, backend) for dtype in pinned} == pinned


@each("samplers")
@pytest.mark.parametrize("again", [False, True], ids=["as stored", "pickled again"])
def test_a_pickled_sampler_goes_on_and_back(release, key, again):
    sampler, rows = unpickled(release, "samplers")[key]
    sampler = pickle.loads(pickle.dumps(sampler)) if again else sampler
    assert_holds(scenes.going_on(sampler, rows), stored(release, "samplers")[key])


@each("values")
def test_other_pickles_open_whole(release, key):
    found = map(scenes.described, unpickled(release, "values")[key])
    assert_holds(list(found), stored(release, "values")[key])


@each("values")
def test_they_pickle_again_naming_only_public_classes(release, key):
    named = set()

    class Watcher(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("logitsieve"):
                named.add(f"{module}.{name}")
            return super().find_class(module, name)

    data = pickle.dumps([unpickled(release, "values")[key], unpickled(release, "samplers")])
    values, _ = Watcher(io.BytesIO(data)).load()
    assert named <= {f"logitsieve.{name}" for name in ls.__all__}
    assert_holds(list(map(scenes.described, values)), stored(release, "values")[key])


@every_release
def test_pickled_chains_and_their_text_draw_the_same_tokens(release):
    chains, texts = unpickled(release, "values")["chains"], stored(release, "values")["chains"]
    for chain, text, pinned in zip(chains, texts, stored(release, "tokens").values(), strict=True):
        assert ls.parse(text["text"]) == chain
        assert scenes.tokens_of(chain, "float32", "auto") == pinned["float32"]


@each("outputs")
def test_commands_print_the_same_json(release, key, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_holds(scenes.output_of(json.loads(key)), stored(release, "outputs")[key])


@every_release
def test_a_comparison_has_the_same_form(release, model_folder, tmp_path, monkeypatch):
    def form(value):  # The figures are the model's, and this model is another.
        if isinstance(value, dict):
            return {key: form(item) for key, item in value.items()}
        return list(map(form, value[:1])) if isinstance(value, list) else None

    monkeypatch.chdir(tmp_path)
    found, pinned = scenes.comparison(model_folder), stored(release, "comparison")
    assert found["format"] == pinned["format"]
    assert_holds(form(found), form(pinned))


@each("names")
def test_a_public_name_takes_the_same_arguments(release, key):
    value, pinned = pkgutil.resolve_name(key), stored(release, "names")[key]
    if pinned is None:
        return
    # An argument that was required may have gained a default, since every old call gives it.
    required = {name for name, _, default in pinned if default is None}
    found = [
        [name, kind, None if name in required else default]
        for name, kind, default in scenes.parameters_of(value)
    ]
    positional = [one for one in pinned if one[1].startswith("POSITIONAL")]
    assert found[: len(positional)] == positional
    assert [one for one in pinned if one not in found] == []
    assert [one for one in found if one not in pinned and one[2] is None] == []


@every_release
def test_commands_take_the_same_flags(release):
    found = scenes.flags()
    for command, pinned in stored(release, "flags").items():
        assert set(pinned) <= set(found[command])
