"""`Between` on the page: its editor, its charts and its copies."""

import re

import pytest
from playwright.sync_api import expect
from tabs import button, copy, step

pytestmark = pytest.mark.slow

CHAIN = "Between('[', ']', budget=1, inside=Allow(['sea']), outside=Allow(['lamp']) | TopK(1))"


def test_it_is_built_with_the_controls(visit):
    page = visit(chain="", prompt="<think>")
    page.get_by_label("Stage to add").select_option("Between")
    button(page, "Add").click()
    page.get_by_label("Stage for inside").select_option("Allow")
    button(page, "Add inside").click()
    page.get_by_role("textbox", name="Allow ids").fill("sea")
    button(page, "Add outside").click()
    expect(button(page, "Add outside")).to_be_focused()
    for name, typed in {"end": "]", "budget": "1", "closing": r"\n]"}.items():
        page.get_by_role("textbox", name=f"Between {name}").fill(typed)
    assert step(page, 3) == [" sea", "↵\n", "]"]
    expect(page.locator(".token.forced")).to_have_count(2)
    page.get_by_role("textbox", name="Between budget").fill("")
    button(page, "Remove TopP").click()
    expect(page.locator(".source")).to_have_value(
        r"""Between('<think>', "]", inside=Allow(["sea"]), closing="\n]")"""
    )


def test_the_charts_show_the_side_that_ran_in_its_cards_colours(visit):
    page = visit(prompt="[", chain=f"{CHAIN} | Temperature(2)")
    rows, colour = page.locator(".funnel tbody th"), "node => getComputedStyle(node).color"
    expect(rows).to_have_text(["Model", "Betweeninside", "Allow", "Temperature"])
    step(page, 1)
    expect(page.locator(".bars [data-tag=forced] code")).to_have_text("]")
    step(page, 1)
    expect(rows).to_have_text(["Model", "Betweenoutside", "Allow", "TopK", "Temperature"])
    cards = [title.evaluate(colour) for title in page.locator(".title").all()]
    assert [row.evaluate(colour) for row in rows.all()[1:]] == [cards[0], *cards[2:]]
    page.get_by_label("Ask about a word").fill("sea")
    expect(page.locator(".answers")).to_contain_text("Allow(['lamp']), stage 1 (outside)")


def test_a_mistake_is_told_at_the_nested_stage(visit):
    page = visit(chain=CHAIN)
    page.get_by_role("textbox", name="TopK k").fill("0")
    for _ in range(2):
        expect(page.locator(".outside li").last.get_by_role("alert")).to_contain_text("k must be")
        expect(page).to_have_url(re.compile("TopK%280"))
        page.reload()


def test_its_text_is_copied_and_reopened_whole(visit):
    page = visit(prompt="[", chain=CHAIN)
    text, names = "".join(step(page, 3)), {}
    exec(copy(page, "python")[0], names)
    assert names["reply"].text == text
    assert "cannot be expressed" in copy(page, "llama.cpp")[1]
    expect(page).to_have_url(re.compile(r"tokens=\d+\.\d+\.\d+&"))
    page.reload()
    expect(page.locator(".token.inside")).to_have_count(2)
    expect(page.locator(".token.forced")).to_have_text("]")


def test_guidance_on_one_side_asks_for_a_negative_prompt(visit):
    page = visit(chain="Between('[', ']', inside=Guidance(2))", negative="dark")
    expect(page.locator("#negative")).to_be_visible()
