"""The page says when the server is down, and goes on when it is back."""

import pytest
from playwright.sync_api import expect
from tabs import button, step


def go_back(page):
    page.go_back()


def compare(page):
    page.get_by_label("Compare two chains").check()


def type_a_chain(page):
    page.locator(".source").fill("Ban([0]) | TopK(5)")


def write(page):
    button(page, "Write").click(force=True)


@pytest.mark.parametrize("act", [go_back, compare, type_a_chain, write])
def test_what_is_done_while_the_server_is_down_works_once_it_is_back(
    act, visit, serve, model_folder
):
    server = serve(model_folder)
    page = visit(server.address)
    step(page, 2)
    button(page, "Clear").click()
    server.stop()
    expect(page.locator("#status")).to_have_attribute("data-state", "failed")
    expect(page.locator("#status")).to_contain_text("does not answer")
    act(page)
    page.wait_for_timeout(400)
    serve(model_folder, port=server.port)
    expect(page.locator("#status")).to_have_attribute("data-state", "ready")
    expect(page.locator(".charts[aria-busy=true]")).to_have_count(0)
    expect(page.get_by_role("alert")).to_have_count(0)
    lanes = page.locator(".lane").count()
    assert len(step(page, 1)) == lanes * (3 if act is go_back else 1)


def test_a_page_opened_while_the_model_loads_outlives_a_restart(visit, serve, model_folder):
    server = serve(model_folder, ready=False)
    page = visit(server.address)
    expect(page.locator("#status")).to_contain_text("Loading")
    server.stop()
    expect(page.locator("#status")).to_contain_text("does not answer")
    serve(model_folder, port=server.port)
    expect(page.locator(".bars .kept")).to_have_count(5)
