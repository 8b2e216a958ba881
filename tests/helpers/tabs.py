"""What a user does in a tab."""

from playwright.sync_api import expect

expect.set_options(timeout=30_000)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def step(page, count):
    start = page.locator(".lane").first.locator(".token").count()
    for done in range(count):
        button(page, "Step").click()
        expect(page.locator(".lane").first.locator(".token")).to_have_count(start + done + 1)
        expect(button(page, "Write")).to_be_visible()
    return page.locator(".token").all_text_contents()


def copy(page, form):
    """Gives the copied text, and what the page says of it."""
    page.get_by_label("What to copy").select_option(form)
    with page.expect_response("**/api/export") as answer:
        button(page, "Copy").click()
    text = answer.value.json()["text"]
    expect(page.locator(".copied pre")).to_have_text(text)
    return text, page.locator(".copied p").text_content()
