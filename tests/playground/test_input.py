"""No click and no typing is lost, or does more than was meant."""

import re

from playwright.sync_api import expect
from tabs import button, step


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
