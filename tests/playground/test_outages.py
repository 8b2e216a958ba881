"""The page says when the server is down, and goes on when it is back."""

import pytest
from playwright.sync_api import expect
from tabs import button, step

pytestmark = pytest.mark.slow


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


def test_no_control_takes_input_before_the_page_can_act_on_it(visit, address):
    page, held = visit("about:blank"), []
    page.route("**/api/catalogue", lambda route: held.append(route), times=1)
    with page.expect_request("**/api/catalogue"):
        page.goto(address)
    controls = page.locator("#setup :is(button, input, textarea)")
    assert controls.count() >= 10
    assert [control.get_attribute("id") for control in controls.all() if control.is_enabled()] == []
    held[0].continue_()
    assert len(step(page, 1)) == 1


def test_an_outage_is_not_called_a_mistake_in_a_chain(visit, serve, model_folder):
    server = serve(model_folder)
    page = visit(server.address)
    expect(page.locator(".bars .kept")).to_have_count(5)  # The page must have started.
    server.stop()
    compare(page)
    expect(page.locator(".editor .error").last).to_contain_text("does not answer")
    expect(page.locator("#difference")).to_have_text("Both chains use the same seed.")
