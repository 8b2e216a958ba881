"""What the page shows is what runs, and what it copies."""

import re
import shutil
import urllib.parse

import pytest
from playwright.sync_api import expect
from tabs import button, copy, step

import logitsieve as ls

pytestmark = pytest.mark.slow

REPEATING = "The lamp is lit. The lamp is lit. The lamp is"


def test_the_copied_program_generates_the_pages_text(visit, capsys):
    chain = "RepetitionPenalty(1.3) | NoRepeatNGram(3) | Ban(['sea', 0]) | Allow(['lit', 'dark'])"
    page = visit(prompt=REPEATING, chain=chain)
    text = "".join(step(page, 6))
    program, said = copy(page, "python")
    capsys.readouterr()
    exec(program, {})
    assert (capsys.readouterr().out, said) == (f"{text}\n", "Copied.")

    page.locator(".token").nth(2).click()
    expect(page.locator(".charts h2")).to_have_text("Token 3")
    page.locator(".bars .removed").first.click()
    expect(page.locator(".token")).to_have_count(3)
    assert re.search("from token 3 on.*you picked", copy(page, "python")[1])


def test_settings_pasted_while_the_model_loads_are_read_whole(visit, serve, model_folder):
    server = serve(model_folder, ready=False)
    page = visit(server.address)
    page.locator(".source").fill("llama-cli --temp 0.7 --ignore-eos")
    expect(page.get_by_role("alert")).to_contain_text("when the model is ready")
    server.loader.run()
    expect(page.locator(".audit pre")).to_contain_text("Ban([0]")
    expect(page.locator(".title strong", has_text="Ban")).to_have_count(1)
    expect(page.locator(".funnel")).to_contain_text("Ban")
    assert "ls.Ban([0]" in copy(page, "python")[0]


def test_a_field_holds_one_value(visit):
    page = visit(chain="Mirostat(5)")
    tau = page.get_by_role("textbox", name="Mirostat tau")
    tau.press("Control+a")
    tau.press_sequentially("3,5")
    expect(page.locator(".source")).to_have_value("Mirostat(3.5)")
    for typed, words in [("3, eta=5", "one value"), ("3) | TopK(1", "one value"), ("1,000", "or")]:
        tau.fill(typed)
        expect(page.get_by_role("alert")).to_contain_text(words)
        expect(page.locator(".source")).to_have_value("Mirostat(3.5)")
        expect(page.locator(".charts")).to_have_attribute("aria-busy", "true")


def test_another_model_is_not_given_the_text_and_nothing_is_lost(
    visit, serve, model_folder, tmp_path, model_runs
):
    server = serve(model_folder)
    page = visit(server.address, chain="Allow(['sea', 'lamp'])")
    text = "".join(step(page, 3))
    server.stop()
    other = serve(str(shutil.copytree(model_folder, tmp_path / "other")), port=server.port)
    model_runs.clear()
    for _ in range(2):
        expect(page.locator("#foreign")).to_contain_text(f"written by {model_folder}")
        expect(page.locator("#status")).to_contain_text("other")
        expect(page.locator(".tokens")).to_contain_text(text)
        expect(button(page, "Write")).to_be_disabled()
        page.wait_for_timeout(400)  # The address is saved by now.
        page.reload()
    assert model_runs == []
    other.stop()
    serve(model_folder, port=server.port)
    expect(page.locator(".token")).to_have_count(3)
    expect(page.locator("#foreign")).to_be_hidden()
    assert "".join(step(page, 1)[:3]) == text


def test_another_models_text_can_be_put_aside(visit, address):
    page = visit(f"{address}/", tokens="70.71", model="some/other", text="Kept words")
    button(page, "Start again with this model").click()
    step(page, 1)
    page.go_back()
    expect(page.locator(".tokens")).to_contain_text("Kept words")


def test_rewriting_keeps_both_texts_if_one_chain_has_a_mistake(visit):
    page = visit(chain2="Ban([0]) | TopK(5) | Temperature(0.8)")
    before = step(page, 2)
    page.locator(".source").last.fill("TopQ(3)")
    with page.expect_response("**/api/step"):
        button(page, "Rewrite").click()
    expect(button(page, "Write")).to_be_visible()
    expect(page.locator("#difference")).to_contain_text("Chain B has a mistake")
    expect(page.locator(".token")).to_have_text(before)


def test_allow_and_bias_take_words(visit, tokenizer):
    page = visit(chain="")
    for name in ("LogitBias", "Allow"):
        page.get_by_label("Stage to add").select_option(name)
        button(page, "Add").click()
        expect(page.locator(".funnel")).to_contain_text(name)
    page.get_by_role("textbox", name="Allow ids").fill("sea, lamp")
    page.get_by_role("textbox", name="LogitBias bias").fill("sea: 100")
    expect(page.locator(".caption").first).to_contain_text("lamp")
    assert step(page, 2) == [" sea", " sea"]
    words = copy(page, "command")[0].split("'")
    assert list(ls.parse(words[1])[1].bias) == tokenizer.encode(" sea")


def test_a_chosen_engine_gives_way_to_a_paste_that_is_plainly_anothers(visit):
    page = visit()
    page.locator(".source").fill('{"temperature": 0.5}')
    page.get_by_label("Settings from").select_option("vllm")
    expect(page.locator(".audit summary")).to_contain_text("vllm settings")
    page.locator(".source").fill('{"temperature": 0.6}')
    expect(page.get_by_role("textbox", name="Temperature t")).to_have_value("0.6")
    expect(page.get_by_label("Settings from")).to_have_value("vllm")
    page.locator(".source").fill("llama-cli --temp 0.7")
    expect(page.locator(".audit summary")).to_contain_text("llama.cpp settings")
    expect(page.get_by_label("Settings from")).to_have_value("")


def test_asking_about_a_word_outside_the_bars(visit):
    page = visit(chain="Ban(['sea']) | TopK(3)")
    page.get_by_label("Ask about a word").fill("sea")
    expect(page.locator(".answers")).to_contain_text(re.compile(r'" sea".*Ban', re.DOTALL))
    expect(page.locator(".bars .removed", has_text="·sea")).to_contain_text("Ban")


@pytest.mark.parametrize("phrase", ["sea lamp", "lamp lam*"])
def test_phrases_are_avoided_and_each_backtrack_is_marked(phrase, visit):
    page = visit(chain="Allow(['sea', 'lamp', 'lit']) | Temperature(9)", prompt="Go")
    page.get_by_text("Phrases to avoid").click()
    page.get_by_label("Phrases to avoid").fill(phrase)
    button(page, "Write").click()
    expect(page.locator(".tokens")).to_contain_text("limit reached")
    text = "".join(page.locator(".token").all_text_contents())
    assert phrase.rstrip("*") not in text
    names = {}
    exec(copy(page, "python")[0], names)
    assert names["reply"].text == text

    marks = page.locator(".went-back").count()
    expect(page).to_have_url(re.compile("back="))
    page.wait_for_timeout(400)
    page.reload()
    expect(page.locator(".tokens")).to_contain_text("limit reached")
    expect(page.locator(".went-back")).to_have_count(marks)
    page.locator(".went-back").first.click()
    expect(page.locator(".hint")).to_contain_text(f"to avoid “{phrase}”")
    expect(page.locator(".bars .removed .fate", has_text="Avoid").first).to_be_visible()


def test_a_word_is_followed_through_all_its_tokens(visit):
    page = visit(prompt="The", chain="Temperature(2) | Ban(['fox'])")
    page.get_by_label("Ask about a word").fill("fox")
    answer = page.locator(".answers p").first
    expect(answer).to_contain_text('" fox" is 4 tokens')
    expect(answer).to_contain_text(re.compile(r"of 0%: \"x\".*by Ban\(\['fox'\]\), stage 2"))
    page.get_by_label("Prompt", exact=True).fill("The\n")
    expect(answer).to_contain_text('"fox" is 3 tokens')


def test_with_phrases_step_adds_the_one_token_that_is_marked_as_drawn(visit):
    chain = "Allow(['sea', 'lamp']) | LogitBias({'sea': 50})"
    page = visit(chain=chain, avoid='"sea"\nlamp lamp lamp lamp dark')
    expect(page.locator("#phrases")).to_contain_text("“sea” and “lamp lamp")
    expect(page.locator(".bars [data-tag=drawn] code")).to_have_text("·lamp")
    expect(page.locator(".charts .hint")).to_contain_text("leads to “sea”")
    page.get_by_label("Ask about a word").fill("dark")
    expect(page.locator(".answers p").first).to_contain_text("Allow(['sea', 'lamp']), stage 1.")
    assert step(page, 2) == [" lamp", " lamp"]


def test_a_word_begun_with_a_phrase_goes_on_after_a_reload_with_another_chain(visit):
    chain = "Allow([290, 88]) | LogitBias({290: 60}) | PresencePenalty(120)"
    page = visit(chain=chain, avoid="sea")
    assert step(page, 1) == [" sea"]
    expect(page).to_have_url(re.compile("midword=0"))
    saved = dict(urllib.parse.parse_qsl(page.url.partition("#")[2]))
    page = visit(**saved | {"chain": "Allow([12, 88]) | LogitBias({12: 60})"})
    expect(page.locator(".bars [data-tag=drawn] code")).to_have_text("x")
    button(page, "Step").click()
    expect(page.locator(".token")).to_have_text([" sea", "x"])


def test_a_word_that_would_be_avoided_is_not_just_called_kept(visit):
    page = visit(chain="", avoid="fox")
    page.get_by_label("Ask about a word").fill("fox")
    expect(page.locator(".answers p").first).to_contain_text('go back, to avoid "fox"')


def test_an_unclear_list_of_phrases_is_refused_under_its_box(visit):
    page = visit(avoid="sea")
    page.get_by_label("Phrases to avoid").fill("young, boy")
    expect(page.locator("#bad-phrases")).to_contain_text("one phrase or several")
    expect(button(page, "Write")).to_be_disabled()
    page.get_by_label("Phrases to avoid").fill("young\nboy")
    expect(page.get_by_role("alert")).to_have_count(0)
    step(page, 1)


def test_a_finished_text_shows_while_it_loads_and_is_not_written_past(
    visit, serve, model_folder, slow_down
):
    server = serve(model_folder, ready=False)
    state = {"tokens": "290.264.0", "text": " sea lamp<end>", "model": model_folder, "chat": "1"}
    page = visit(f"{server.address}/", **state)
    expect(page.locator(".tokens")).to_contain_text("sea lamp<end>")
    slow_down(0.5)
    server.loader.run()
    button(page, "Write").click()
    expect(page.locator(".tokens")).to_contain_text("sea lamp<end>ended")
    expect(button(page, "Write")).to_be_disabled()
    expect(page.locator(".token")).to_have_count(3)
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_chat_template_that_the_model_lacks_is_unticked_with_a_reason(visit, serve, model_folder):
    server = serve(model_folder)
    server.loader.model.template_source = ""
    page = visit(f"{server.address}/", chat="1", tokens="290", model=model_folder)
    expect(page.locator("#no-template")).to_be_visible()
    expect(page.locator("#chat")).not_to_be_checked()
    expect(page.locator(".token")).to_have_count(1)
    assert step(page, 1)[0] == " sea"
    refusal = page.request.post(f"{server.address}/api/step", data={"prompt": "a", "chat": True})
    assert "no chat template" in refusal.json()["error"]


def test_a_banned_word_and_a_negative_prompt_outlive_a_copy_and_a_paste(visit):
    page = visit(chain="Ban(['lamp']) | Guidance(2)", negative="dark")
    settings, _ = copy(page, "llama.cpp-2024")
    page = visit()
    page.locator(".source").fill(settings)
    expect(page.locator("#negative")).to_have_value("dark")
    expect(page.locator(".caption").first).to_contain_text('" lamp"')


def test_the_copied_command_can_be_pasted_back(visit):
    page = visit(chain="TopK(7)")
    command, _ = copy(page, "command")
    page.locator(".source").fill("# mine\nls.TopK(3)")
    expect(page.get_by_role("textbox", name="TopK k")).to_have_value("3")
    page.locator(".source").fill(command)
    expect(page.get_by_role("textbox", name="TopK k")).to_have_value("7")
    expect(page.locator(".editor .remark")).to_contain_text("Only this command's chain")


def test_a_copy_is_withdrawn_when_it_no_longer_holds(visit):
    page = visit()
    for change in (
        lambda: page.get_by_label("Seed").fill("8"),
        lambda: step(page, 1),
        lambda: page.get_by_label("What to copy").select_option("python"),
    ):
        copy(page, "command")
        expect(page.locator(".copied")).to_be_visible()
        change()
        expect(page.locator(".copied")).to_be_hidden()
