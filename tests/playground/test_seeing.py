"""What happens is in view, and is drawn whole."""

import pytest
from playwright.sync_api import expect
from tabs import button, step

pytestmark = pytest.mark.slow

FIVE = "Ban([0]) | DRY(0.8) | TopK(40) | MinP(0.01) | DynamicTemperature(0.5, 1)"


def test_an_error_shows_at_its_stage_and_on_the_charts(visit):
    page = visit(chain=FIVE)
    page.get_by_role("slider", name="DynamicTemperature low").fill("1.5")
    for _ in range(2):
        expect(page.locator(".stages li").nth(4).get_by_role("alert")).to_contain_text("low")
        expect(page.locator(".hint")).to_contain_text("DynamicTemperature")
        expect(page.locator(".hint")).to_be_in_viewport()
        expect(page.locator(".title")).to_have_count(5)
        page.wait_for_timeout(400)  # The address is saved by now.
        page.reload()
    page.get_by_role("slider", name="DynamicTemperature low").fill("0.2")
    expect(page.locator(".charts")).to_have_attribute("aria-busy", "false")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_on_a_phone_a_tapped_word_shows_its_bars(visit):
    page = visit(chain=FIVE)
    page.set_viewport_size({"width": 390, "height": 720})
    step(page, 3)
    page.locator(".token").last.click()
    expect(page.locator(".charts h2")).to_have_text("Token 3")
    expect(page.locator(".bars button").nth(3)).to_be_in_viewport()
    expect(page.locator(".token").last).to_be_in_viewport()
    page.keyboard.press("Tab")
    expect(page.locator(".bars :focus")).to_have_count(1)


def test_the_text_has_room_and_follows_the_writing_and_the_chosen_token(visit):
    page = visit(chain="Allow(['\\n', 'sea']) | Temperature(99)", prompt="Go")
    page.set_viewport_size({"width": 1280, "height": 800})
    lines = "box => box.clientHeight / parseFloat(getComputedStyle(box).lineHeight)"
    assert page.locator(".tokens").evaluate(lines) >= 8
    button(page, "Write").click()
    expect(page.locator(".ending")).to_be_in_viewport()
    expect(page.locator(".token").first).not_to_be_in_viewport()
    page.goto(f"{page.url}&at=0")
    expect(page.locator(".charts h2")).to_have_text("Token 1")
    expect(page.locator(".token").first).to_be_in_viewport()


@pytest.mark.parametrize(
    "chain", [FIVE, "llama-cli --temp 0.7 --dry-multiplier 0.8", f"TopK({'9' * 99}x)"]
)
def test_a_narrow_page_does_not_scroll_sideways(chain, visit):
    page = visit(avoid="x" * 99)
    page.set_viewport_size({"width": 320, "height": 640})
    with page.expect_response("**/api/read"):
        page.locator(".source").fill(chain)
    button(page, "Copy").click()
    expect(page.locator(".copied")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 320


@pytest.mark.parametrize("text", ["🇯🇵", "👨‍👩‍👧", "مرحبا"])
def test_text_that_spans_tokens_is_drawn_as_it_is_in_one_piece(
    text, visit, tokenizer, model_folder
):
    page = visit(prompt=text, tokens=".".join(map(str, tokenizer.encode(text))), model=model_folder)
    pieces = page.locator(".token").all_text_contents()
    assert "".join(pieces) == text
    assert text in pieces or text.isalpha()
    width = "nodes => nodes.reduce((sum, node) => sum + node.getBoundingClientRect().width, 0)"
    whole = page.locator(".prompt")
    page.evaluate("document.querySelector('.prompt').after(' ')")
    assert page.locator(".token").evaluate_all(width) == pytest.approx(
        whole.evaluate_all(width), abs=1
    )


def test_every_stage_has_a_colour_of_its_own(visit):
    page = visit(chain=" | ".join(f"TopK({99 - n})" for n in range(14)))
    colours = "nodes => nodes.map(node => getComputedStyle(node).color)"
    assert len(set(page.locator(".title").evaluate_all(colours))) == 14


def test_a_mistake_is_marked_in_its_line_which_may_wrap(visit):
    page = visit()
    page.locator(".source").fill(f"{FIVE} | TopQ(3) | Temperature(2)")
    expect(page.locator(".editor .error mark")).to_have_text("TopQ")
    expect(page.locator(".editor .error")).not_to_contain_text("^")


def test_a_new_stage_comes_into_view(visit):
    page = visit(chain=FIVE)
    button(page, "Add").click()
    expect(page.locator(".stages li").nth(5)).to_be_in_viewport(ratio=0.9)
