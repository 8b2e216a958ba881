"""No click and no typing is lost, or does more than was meant."""

import re

import pytest
from playwright.sync_api import expect
from tabs import button, step

pytestmark = pytest.mark.slow


def test_a_bar_takes_a_click_while_the_text_streams(visit, slow_down):
    slow_down(0.05)
    page = visit()
    button(page, "Write").click()
    expect(page.locator(".token").nth(2)).to_be_attached()
    page.locator(".bars button").nth(10).hover()
    page.mouse.down()
    pressed = page.locator(".bars button").nth(10).get_attribute("data-id")
    page.wait_for_timeout(400)
    page.mouse.up()
    expect(button(page, "Write")).to_be_visible()
    expect(page).to_have_url(re.compile(rf"tokens=[\d.]*\.{pressed}&"))


def test_rewrite_can_be_stopped_before_its_first_token(visit, slow_down):
    page = visit()
    before = step(page, 3)
    slow_down(1)
    with page.expect_response("**/api/step"):
        button(page, "Rewrite").click()
        button(page, "Stop").click()
    page.wait_for_timeout(200)
    expect(button(page, "Write")).to_be_visible()
    expect(page.locator(".token")).to_have_text(before)


def test_a_slider_cannot_overwrite_text_that_has_a_typo(visit):
    page, typed = visit(), "TopK(7) | Temperatur(1.1"
    page.locator(".source").fill(typed)
    expect(page.get_by_role("alert")).to_be_visible()
    box = page.get_by_role("slider", name="TopK k").bounding_box()
    page.mouse.click(box["x"] + box["width"] - 5, box["y"] + box["height"] / 2)
    expect(page.get_by_role("slider", name="TopK k")).to_be_disabled()
    expect(page.locator(".source")).to_have_value(typed)


def test_a_double_click_removes_one_stage(visit):
    page = visit(chain="TopK(5) | TopP(0.9) | MinP(0.1)")
    button(page, "Remove TopK").dblclick()
    expect(page.locator(".source")).to_have_value("TopP(0.9) | MinP(0.1)")


def test_choosing_the_generated_token_keeps_the_text(visit):
    page = visit()
    before = step(page, 4)
    page.locator(".next").press("Home")
    page.locator(".bars [data-tag=written]").click()
    assert step(page, 1)[:4] == before


def test_write_straight_after_stop_goes_on(visit, slow_down):
    page = visit()
    slow_down(0.2)
    with page.expect_request("**/api/step"):
        button(page, "Write").click()
    page.evaluate("for (let n = 0; n < 2; n++) document.querySelector('#write').click()")
    expect(page.locator(".token").nth(3)).to_be_attached()
    expect(button(page, "Stop")).to_be_visible()


def test_a_comma_between_digits_is_asked_about(visit):
    page = visit(chain="DRY(0,8) | XTC(0,1)")
    expect(page.locator(".editor .question")).to_contain_text("mean DRY(0.8) and XTC(0.1)?")
    button(page, "Yes").click()
    expect(page.get_by_role("textbox", name="DRY multiplier")).to_have_value("0.8")
    expect(page.locator(".editor .question")).to_be_hidden()
    page.locator(".source").fill("Temperature(0,8)")
    expect(page.locator(".editor .error mark")).to_have_text(",")


def test_a_word_can_be_added_at_the_end_of_a_field(visit):
    page = visit(chain="Ban(['sea', (70, 71), ',']) | LogitBias({'lit': 1})")
    for name, typed in [("Ban ids", ", it's"), ("LogitBias bias", ", sea: 3,5, land: -3")]:
        field = page.get_by_role("textbox", name=name)
        field.press("End")
        field.press_sequentially(typed)
    expect(page.locator(".source")).to_have_value(
        """Ban([(70, 71), ',', "sea", "it's"]) | LogitBias({"lit": 1, "sea": 3.5, "land": -3})"""
    )
    expect(page.get_by_role("alert")).to_have_count(0)


FIELDS = [
    ("Ban", "['a', 'b'], c,", """['a', 'b', "c"]"""),
    ("Ban", r"\n, \newline, [INST]", r'["\n", "\\newline", "[INST]"]'),
    ("Ban", "['a'", "has a bracket"),
    ("LogitBias", "{'a': 1}, 5: 3,7: -inf", "{'a': 1, 5: 3, 7: -inf}"),
    ("LogitBias", "':': -0,5, (1, 2): 1", "{':': -0.5, (1, 2): 1}"),
    ("LogitBias", "sea: 1, land", "as in land: 2"),
    ("LogitBias", "sea: 1,000", "could be 1.000 or 1000"),
    ("TopK", "07", "7"),
    ("TopK", "50%", "must be an integer"),
    ("TopP", "12,5 %", "0.125"),
    ("Temperature", "07", "could be 0.7 or 7"),
    ("Temperature", "50%", "must be a finite number"),
    ("Temperature", "00,5", "00.5"),
    ("Between", r"So: \n</think>", r'"So: \n</think>"'),
]


def test_what_is_typed_in_a_field_becomes_a_value_or_a_reason(visit):
    read = """async (cases) => {
      const { asChainText } = await import("./fields.js");
      const { stages } = await (await fetch("api/catalogue")).json();
      return cases.map(([name, typed]) => {
        try { return asChainText(typed, stages.find((kind) => kind.name === name).parameters[0]); }
        catch (error) { return `refused: ${error.message}`; }
      });
    }"""
    for (_, _, wanted), found in zip(FIELDS, visit().evaluate(read, FIELDS), strict=True):
        assert wanted in found if re.match("[a-z]", wanted) else found == wanted


def test_a_mistake_beside_a_slider_is_told_at_its_stage(visit):
    page = visit(chain="TopP(0.9) | Temperature(1)")
    page.get_by_role("textbox", name="TopP p").fill("50%")
    expect(page.locator(".source")).to_have_value("TopP(0.5) | Temperature(1.0)")
    page.get_by_role("textbox", name="Temperature t").fill("07")
    expect(page.locator(".stages li").last.get_by_role("alert")).to_contain_text("0.7 or 7")
