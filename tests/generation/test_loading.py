"""The options of `load_model`, and the settings that come with a model."""

import shutil

import huggingface_hub
import pytest
import tiny_gguf
import tiny_models
import torch

import logitsieve as ls


@pytest.fixture
def _llama():
    pytest.importorskip("llama_cpp")


def test_dtype_context_size_and_threads(model_folder):
    before = torch.get_num_threads()
    model = ls.load_model(model_folder, "cpu:0", torch.bfloat16, context_size=10, threads=3)
    threads = torch.get_num_threads()
    torch.set_num_threads(before)
    reply = ls.generate(model, "A", "Ban([0])", 1)
    assert (model._network.dtype, threads) == (torch.bfloat16, 3)
    assert (len(reply.tokens), reply.finish_reason) == (9, "length")


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        (None, {"gpu_layers": 3}, "is for GGUF files"),
        (None, {"dtype": "int8"}, "dtype must be"),
        (None, {"context_size": 97}, "holds only 96"),
        (None, {"threads": 0}, "threads"),
        (None, {"device": "meta"}, "no device 'meta'"),
        (None, {"device": "gpu"}, "torch finds cpu"),
        ("a/b:Q4_K_M", {"dtype": "float16"}, "is for transformers models"),
    ],
)
def test_an_option_that_does_not_apply_is_refused(model_folder, name, options, words):
    with pytest.raises(ValueError, match=words):
        ls.load_model(name or model_folder, **options)


@pytest.mark.parametrize(
    ("stated", "chain"),
    [
        ({}, "MinP(0.1) | Temperature(0.8)"),
        ({"do_sample": True}, "MinP(0.1) | Temperature(0.8)"),
        ({"do_sample": True, "temperature": 1.0}, ""),
        ({"do_sample": True, "temperature": 0.7, "top_p": 0.8}, "TopP(0.8) | Temperature(0.7)"),
        (
            {"repetition_penalty": 1.1, "suppress_tokens": [3]},
            "Ban([3]) | RepetitionPenalty(1.1, window=64)",
        ),
    ],
)
def test_with_no_chain_the_stated_settings_run(tmp_path, stated, chain):
    model = ls.load_model(tiny_models.scripted(tmp_path, generation=stated))
    assert ls.generate(model, "A").chain == ls.parse(chain)


@pytest.mark.usefixtures("_llama")
def test_a_gguf_files_settings_and_options(tmp_path):
    path = tiny_gguf.write(tmp_path / "m.gguf", "llama", sampling_temp=0.6, sampling_top_k=20)
    model = ls.load_model(path, context_size=300, gpu_layers=0, threads=1)
    assert ls.generate(model, "A").chain == ls.parse("TopK(20) | Temperature(0.6)")
    assert (model.context_size, model.llama.n_threads) == (300, 1)
    with pytest.raises(ValueError, match="the device is cpu"):
        ls.load_model(path, "cpu", gpu_layers=3)


@pytest.mark.usefixtures("_llama")
def test_a_gguf_on_the_hub_is_chosen_by_its_tag(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--a--b"
    (folder := repository / "snapshots" / ("0" * 40)).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    file = tiny_gguf.write(folder / "m-Q4_K_M.gguf", "llama")
    for name in ("m-Q4_K.gguf", "m-BF16.gguf", "m.f16.gguf", "mmproj-F16.gguf"):
        shutil.copy(file, folder / name)
    for tag, name in (("q4_k_m", "m-Q4_K_M"), ("Q4_K", "m-Q4_K"), ("F16", "m.f16")):
        assert ls.load_model(f"a/b:{tag}").path == str(folder / f"{name}.gguf")
    with pytest.raises(ValueError, match="no GGUF file for 'Q8_0'"):
        ls.load_model("a/b:Q8_0")
