"""The page with a model that thinks, and that has settings of its own."""

import actors
import pytest
import tiny_models
from playwright.sync_api import expect
from tabs import copy, step

pytestmark = pytest.mark.slow
STORED = "TopK(20) | Temperature(0.6)"


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    scripts = (
        ["\n", "<think>", "dark", "</think>", word, ".", "<|im_end|>"]
        for word in (" dark", " calm")
    )
    options = actors.FAMILIES["qwen3"] | {"template": actors.template("qwen3")}
    stated = {"do_sample": True, "temperature": 0.6, "top_k": 20}
    return tiny_models.scripted(
        tmp_path_factory.mktemp("thinker"), *scripts, generation=stated, **options
    )


def test_a_new_page_takes_the_models_settings_but_keeps_an_edit(visit, serve, thinker):
    server = serve(thinker, ready=False)
    new, edited, linked = (
        visit(server.address),
        visit(server.address),
        visit(server.address, chain="Greedy()"),
    )
    edited.locator(".source").fill("MinP(0.3)")
    server.loader.run()
    expect(new.locator(".source")).to_have_value(STORED)
    expect(new.locator("#origin")).to_contain_text("generation_config.json")
    for page, chain in ((edited, "MinP(0.3)"), (linked, "Greedy()")):
        expect(page.locator("#status")).to_have_attribute("data-state", "ready")
        expect(page.locator(".source")).to_have_value(chain)
        expect(page.locator("#origin")).to_be_hidden()


def test_reasoning_is_marked_and_phrases_are_avoided_in_the_answer_alone(visit, serve, thinker):
    page = visit(serve(thinker, thinking=True).address, chat=1, avoid="dark", chain="Greedy()")
    expect(page.locator(".bars .kept")).to_have_count(1)
    assert step(page, 4) == ["<think>", "dark", "</think>", " calm"]
    expect(page.locator(".token.inside")).to_have_text(["dark", "</think>"])
    assert "thinking=True" in copy(page, "python")[0]
