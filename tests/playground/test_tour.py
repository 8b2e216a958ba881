"""The page's main jobs, in a real Chromium. Nearly all other browser tests are `slow`."""

import re

import pytest
from playwright.sync_api import expect
from tabs import step


def test_a_slider_redraws_without_the_model(visit, model_runs):
    page = visit()
    expect(page.locator(".bars .kept")).to_have_count(5)
    model_runs.clear()
    page.get_by_role("slider", name="TopK k").fill("3")
    expect(page.locator(".bars .kept")).to_have_count(3)
    expect(page.locator(".funnel tbody tr").nth(2)).to_contain_text("TopK3")
    assert model_runs == []
    colour = "node => getComputedStyle(node).color"
    removed, card = page.locator(".removed .fate", has_text="TopK"), page.locator(".title").nth(1)
    assert removed.first.evaluate(colour) == card.evaluate(colour)


def test_pasted_settings_are_audited_and_become_controls(visit):
    page = visit()
    page.locator(".source").fill("llama-cli --temp 0 --repeat-penalty 1.3")
    expect(page.locator(".audit summary")).to_have_text(
        "Audit of llama.cpp settings: deterministic"
    )
    expect(page.locator(".audit pre")).to_contain_text("hidden default")
    expect(page.get_by_role("textbox", name="RepetitionPenalty r")).to_have_value("1.3")


@pytest.mark.slow
def test_branching_by_keyboard_and_going_back(visit):
    page = visit()
    before = step(page, 4)
    page.locator(".next").press("Home")
    page.keyboard.press("ArrowRight")
    expect(page.locator(".charts h2")).to_have_text("Token 2")
    page.keyboard.press("Tab")
    page.locator(".bars [data-tag=written]").press("End")
    chosen = page.locator(".bars :focus").get_attribute("data-id")
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile(rf"tokens=\d+\.{chosen}&"))
    expect(page.locator(".token")).to_have_count(2)
    page.go_back()
    expect(page.locator(".token")).to_have_text(before)


def test_prompts_and_tokens_stay_text(visit, tokenizer, model_folder):
    markup = "<img src=x onerror=alert(1)>"
    ids = ".".join(map(str, tokenizer.encode(markup + "\u202e")))
    page = visit(prompt=markup, tokens=ids, model=model_folder, chain=f"Ban([{markup!r}])")
    expect(page.locator(".tokens")).to_have_text(f"{markup}{markup}\\u202enext")
    page.locator(".source").fill(markup)
    expect(page.get_by_role("alert")).to_contain_text("<img")
    expect(page.locator("main img")).to_have_count(0)


def test_reasoning_and_forced_tokens_are_marked(visit):
    chain = "Between('[', ']', budget=2, inside=Allow(['sea']), outside=Allow(['lamp']))"
    page = visit(prompt="[", chain=chain)
    assert step(page, 4) == [" sea", " sea", "]", " lamp"]
    expect(page.locator(".token.inside")).to_have_text([" sea", " sea", "]"])
    expect(page.locator(".token.inside").first).to_have_css("font-style", "italic")
    expect(page.locator(".token").last).to_have_css("font-style", "normal")
    page.locator(".token.forced").click()
    expect(page.locator(".charts .hint")).to_contain_text("Between forces this token")
