"""A short tour in Firefox. Playwright drives only its own builds, so this uses Mozilla's driver."""

import shutil
import socket

import pytest
from marionette_driver import By, Wait
from marionette_driver.marionette import Marionette

pytestmark = pytest.mark.slow

FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")


@pytest.fixture
def firefox(tmp_path):
    if FIREFOX is None:
        pytest.skip("there is no Firefox on PATH")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    driver = Marionette(
        port=port, bin=FIREFOX, headless=True, workspace=str(tmp_path), gecko_log=str(tmp_path)
    )
    driver.start_session()
    yield driver
    driver.quit()
    driver.cleanup()


def test_writing_branching_editing_and_reloading(firefox, address):
    def find(selector):
        return firefox.find_elements(By.CSS_SELECTOR, selector)

    def texts(selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(n => n.textContent)"
        return firefox.execute_script(script, [selector])

    def until(condition):
        Wait(firefox, timeout=30).until(lambda _: condition())

    firefox.navigate(address)
    until(lambda: find(".bars button"))
    for count in (1, 2, 3):
        find("#step")[0].click()
        until(lambda count=count: len(find(".token")) == count and texts("#write") == ["Write"])
    until(lambda: "".join(texts(".token")) and "text=" in firefox.get_url())

    find(".tokens [aria-selected=true]")[0].send_keys("\ue011")  # Home
    until(lambda: texts(".charts h2") == ["Token 1"])
    other = find(".bars .removed")[0]
    chosen = other.get_attribute("data-id")
    other.click()
    until(lambda: f"tokens={chosen}&" in firefox.get_url())

    find("[aria-label='TopK k']:not([type=range])")[0].send_keys("0")
    until(lambda: "TopK%2850%29" in firefox.get_url())
    written = texts(".token")
    firefox.refresh()
    until(lambda: texts(".token") == written and texts(".funnel td span")[4:5] == ["50"])
    assert not find(".error:not([hidden])")
