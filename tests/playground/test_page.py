"""The page, in a real Chromium."""

import re
from urllib.parse import urlencode, urlsplit

import pytest
from files import ROOT
from playwright.sync_api import expect
from tabs import button, copy, step

pytestmark = pytest.mark.slow


def test_stages_are_added_moved_and_removed_by_keyboard(visit):
    page = visit(chain="TopK(5) | Temperature(2)")
    page.get_by_label("Stage to add").select_option("XTC")
    button(page, "Add").press("Enter")
    button(page, "Move XTC up").press("Enter")
    page.keyboard.press("Enter")  # The focus has moved with it.
    button(page, "Remove Temperature").press("Space")
    page.get_by_role("slider", name="TopK k").press("ArrowRight")
    expect(page.locator(".source")).to_have_value("XTC(0.1, probability=0.5) | TopK(6)")
    expect(page.locator(".funnel tbody th")).to_contain_text(["Model", "XTC", "TopK"])


def test_a_bad_chain_shows_its_error_in_place(visit):
    page = visit()
    page.locator(".source").fill("TopQ(3)")
    expect(page.get_by_role("alert")).to_contain_text("did you mean")
    page.locator(".source").fill("TopP(0.5)")
    expect(page.get_by_role("alert")).to_be_hidden()
    page.get_by_role("textbox", name="TopP p").fill("7")
    expect(page.get_by_role("alert")).to_contain_text("p must be a number in [0, 1]")
    page.get_by_role("slider", name="TopP p").fill("0.2")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_an_error_in_the_prompt_shows_by_the_text_and_not_by_the_chain(visit):
    page = visit()
    page.get_by_label("Prompt", exact=True).fill("x " * 99)
    expect(page.locator(".text .error")).to_contain_text("too long")
    expect(page.locator(".editor .error")).to_be_hidden()
    page.get_by_label("Prompt", exact=True).fill("x")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_rewriting_with_a_chain_that_cannot_draw_keeps_the_text(visit):
    page = visit()
    before = step(page, 2)
    page.locator(".source").fill("Allow([1]) | Ban([1])")
    expect(page.locator(".editor .error")).to_contain_text("Ban")
    expect(page.locator(".editor .error")).not_to_contain_text("row 0")
    with page.expect_response("**/api/step"):
        button(page, "Rewrite").click()
    page.locator(".source").fill("Ban([0]) | TopK(2)")
    expect(page.locator(".bars .kept")).to_have_count(2)
    expect(page.locator(".token")).to_have_text(before)


def test_going_back_undoes_an_edit_of_the_prompt(visit):
    page = visit(prompt="The lamp")
    before = step(page, 2)
    page.get_by_label("Prompt", exact=True).fill("The sea")
    expect(page.locator(".token")).to_have_count(0)
    page.go_back()
    expect(page.get_by_label("Prompt", exact=True)).to_have_value("The lamp")
    expect(page.locator(".token")).to_have_text(before)


def test_the_focus_outlives_the_last_stage(visit):
    page = visit(chain="TopK(5)")
    button(page, "Remove TopK").press("Enter")
    expect(button(page, "Add")).to_be_focused()


def test_writing_gives_the_stepped_tokens_and_stops_at_the_limit(visit):
    page = visit()
    stepped = step(page, 4)
    button(page, "Rewrite").click()
    expect(page.locator(".tokens")).to_contain_text("limit reached")
    assert page.locator(".token").all_text_contents()[:4] == stepped
    expect(button(page, "Write")).to_be_disabled()
    colours = "nodes => nodes.map(node => getComputedStyle(node).backgroundColor)"
    assert len(set(page.locator(".token").evaluate_all(colours))) > 5


def test_the_address_keeps_up_and_tokens_take_clicks_while_it_generates(visit, slow_down):
    slow_down(0.05)
    page = visit(prompt="Mine")
    step(page, 1)
    button(page, "Rewrite").click()
    assert "prompt=Mine" in page.evaluate("location.hash")
    expect(page).to_have_url(re.compile(r"tokens=\d+\.\d+"))
    page.locator(".token").filter(has_text=re.compile(r"\w")).first.click(delay=200)
    expect(page.locator(".charts h2")).to_contain_text("Token ")
    expect(button(page, "Stop")).to_be_visible()


def test_a_chain_is_used_the_moment_it_is_typed(visit, tokenizer):
    page = visit()
    page.locator(".source").fill("Allow([70])")
    page.evaluate("for (let n = 0; n < 3; n++) document.querySelector('#step').click()")
    expect(page.locator(".token")).to_have_text([tokenizer.decode([70])] * 3)
    page.locator(".source").fill("TopK(2)")
    button(page, "Copy").click()
    expect(page.locator(".copied pre")).to_contain_text("TopK(2)")


def test_an_address_with_mistakes_can_be_mended(visit, address, model_folder, tokenizer):
    state = {"seed": "x", "chain": "TopP(1.5)", "tokens": "70", "model": model_folder}
    page = visit(f"{address}/#{urlencode(state)}")
    expect(page.get_by_role("alert")).to_contain_text(["The seed must", "p must be"])
    expect(button(page, "Add")).to_be_disabled()
    page.get_by_label("Seed").fill("3")
    page.locator(".source").fill("TopK(2)")
    expect(page.locator(".token")).to_have_text([tokenizer.decode([70])])
    expect(page.locator(".bars .kept")).to_have_count(2)


def test_two_chains_mark_their_first_difference(visit):
    page = visit(chain="Allow([70])")
    page.get_by_label("Compare two chains").check()
    expect(page.locator(".title")).to_have_count(2)
    page.locator(".source").last.fill("Ban([71], until=2) | LogitBias({70: 50, 71: 99})")
    expect(page.locator(".title")).to_have_count(3)
    step(page, 4)
    expect(page.locator("#difference")).to_have_text("The texts first differ at token 3")
    expect(page.locator(".differs[data-position='2']")).to_have_count(2)


@pytest.mark.parametrize("width", [760, 1000, 1280])
def test_two_lanes_have_level_charts_on_one_scale(width, visit):
    page = visit(chain="Greedy()", chain2="Ban([0]) | TopK(4) | Temperature(9)")
    page.set_viewport_size({"width": width, "height": 800})
    expect(page.locator(".bars .kept")).to_have_count(5)
    left, right = (chart.bounding_box() for chart in page.locator(".charts").all())
    assert left["y"] == right["y"]
    bars = page.locator(".bars .kept .bar:not(.before)").all()
    whole, *quarters = (bar.bounding_box()["width"] for bar in bars)
    assert sum(quarters) == pytest.approx(whole, abs=1)


def test_going_back_brings_back_the_second_chain(visit):
    page = visit(chain2="TopK(2)")
    page.get_by_label("Compare two chains").uncheck()
    expect(page.locator(".lane")).to_have_count(1)
    page.go_back()
    expect(page.locator(".source").nth(1)).to_have_value("TopK(2)")


def test_the_address_holds_the_state_and_tabs_keep_apart(visit):
    first = visit(prompt="Sea & #sky", seed="11", chain="Ban([0]) | Mirostat(4)", chat="1")
    step(first, 3)
    expect(first).to_have_url(re.compile(r"tokens=\d+\.\d+\.\d+&"))
    second, other = visit(first.url), visit(seed="12")
    expect(second.locator(".token")).to_have_text(first.locator(".token").all_text_contents())
    expect(second.get_by_label("Prompt", exact=True)).to_have_value("Sea & #sky")
    step(other, 2)
    assert step(second, 3) == step(first, 3)


@pytest.fixture
def visit_released(visit, serve, any_model_is_tiny):
    def open_tab(release):
        saved = (ROOT / "tests" / "release" / release / "address.txt").read_text()
        return visit(f"{serve('tiny').address}/#{urlsplit(saved.strip()).fragment}")

    return open_tab


def test_a_released_address_opens_whole_and_goes_on(visit_released):
    page = visit_released("v1")
    expect(page.locator(".token")).to_have_text(["M", "x", " lit", " lit"])
    expect(page.locator(".charts h2").first).to_have_text("Token 2")
    expect(page.get_by_label("Prompt", exact=True)).to_have_value("Sea & #sky é")
    expect(page.locator(".source").first).to_have_value("Guidance(1.5) | Ban([0]) | Mirostat(4)")
    expect(page.locator(".audit summary").last).to_contain_text("vllm settings")
    page.locator(".next").first.click()
    assert step(page, 1)[:3] == ["M", "x", "d"]


def test_a_released_address_keeps_its_phrases_and_its_backtrack(visit_released):
    page = visit_released("v2")
    words = "lamp lit sea sea lit sea sea sea lamp lamp lamp lamp lit lamp lit sea".split()
    first, second = (page.locator(".lane").nth(n).locator(".token") for n in range(2))
    expect(first).to_have_text(words)
    expect(second).to_have_text(list("] 3e@h"))
    expect(page.get_by_label("Prompt", exact=True)).to_have_value("Sea & #sky é")
    expect(page.get_by_label("Seed", exact=True)).to_have_value("11")
    expect(page.get_by_label("Phrases to avoid")).to_have_value("lamp sea\nlit lit")
    sources = page.locator(".source")
    expect(sources.first).to_have_value("Allow(['sea', 'lamp', 'lit']) | Temperature(9)")
    expect(sources.last).to_have_value("Ban([0]) | TopK(4) | Mirostat(4)")
    expect(page.locator(".went-back")).to_have_attribute("data-position", "14")
    page.locator(".went-back").click()
    expect(page.locator(".hint").first).to_contain_text("to avoid “lamp sea”")
    expect(page.locator(".funnel").first).to_contain_text("Avoid")
    page.locator(".next").first.click()
    button(page, "Step").click()
    expect(second).to_have_count(7)
    assert [text.strip() for text in first.all_text_contents()[:16]] == words


def test_copying(visit):
    page = visit(chain="Temperature(0.5) | TopK(5)")
    for form, words in [("python", "ls.TopK(5)"), ("command", "--chain"), ("vllm", '"top_k": 5')]:
        assert words in copy(page, form)[0]
        assert words in page.evaluate("navigator.clipboard.readText()")


def test_guidance_asks_for_a_negative_prompt(visit):
    page = visit(negative="dark")
    expect(page.locator("#negative")).to_be_hidden()
    page.locator(".source").fill("Guidance(2)")
    expect(page.locator("#negative")).to_be_visible()
    expect(page.locator(".funnel")).to_contain_text("Guidance")


def test_the_page_works_while_the_model_loads(visit, serve, model_folder):
    server = serve(model_folder, ready=False)
    page = visit(server.address)
    expect(page.locator("#status")).to_contain_text("Loading the model")
    expect(page.locator(".title")).to_have_count(3)
    expect(button(page, "Write")).to_be_disabled()
    server.loader.run()
    expect(page.locator(".bars .kept")).to_have_count(5)


def test_a_model_that_fails_says_why(visit, serve):
    page = visit(serve("missing.gguf").address)
    expect(page.locator("#status")).to_have_text("there is no file 'missing.gguf'")
    expect(page.locator(".hint")).to_have_text("There is no model to chart.")


def test_the_chat_template_is_offered_only_by_a_model_that_has_one(visit, serve, model_folder):
    server = serve(model_folder)
    expect(visit().get_by_label("Chat template")).to_be_visible()
    server.loader.model.template_source = ""
    page = visit(server.address)
    expect(page.locator(".bars .kept")).to_have_count(5)
    expect(page.get_by_label("Chat template")).to_be_hidden()


def test_dark_and_narrow(visit):
    page = visit(chain2="DRY(0.8) | DynamicTemperature(0.5, 1.5)", prompt="x" * 60)
    page.set_viewport_size({"width": 320, "height": 640})
    expect(page.locator(".overview").last).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    expect(page.locator("body")).to_have_css("background-color", "rgb(243, 244, 242)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(16, 19, 21)")
    page.locator("#theme").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(243, 244, 242)")
