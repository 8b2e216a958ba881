"""Usage: python -m scripts.playground_picture OUT.png. Takes the README's screenshot."""

import sys

from benchmarks.playground import playground_page, show


def main(path: str) -> None:
    with playground_page() as page:
        page.set_viewport_size({"width": 1280, "height": 900})
        show(page, chain="TopK(40) | MinP(0.1) | Temperature(1.2)")
        page.get_by_role("button", name="Write", exact=True).click()
        page.locator(".token").nth(60).wait_for()
        page.keyboard.press("Escape")
        page.locator(".token").first.click()
        page.get_by_role("heading", name="Token 1", exact=True).wait_for()
        page.mouse.move(0, 0)
        page.screenshot(path=path, full_page=True)


if __name__ == "__main__":
    main(sys.argv[1])
