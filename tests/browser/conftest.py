import shutil

import pytest

# WebGL without a GPU, and no way out of this machine.
FLAGS = [
    "--use-angle=swiftshader",
    "--enable-unsafe-swiftshader",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
SCREENS = {
    "desk": {"viewport": {"width": 1100, "height": 800}},
    "phone": {"viewport": {"width": 390, "height": 750}, "is_mobile": True, "has_touch": True, "color_scheme": "dark"},
}


@pytest.fixture
def new_page():
    """Fails the test if a page raises, breaks its own policy or asks another host for anything."""
    from playwright.sync_api import sync_playwright

    faults = []

    def new_page(screen, **options):
        page = browser.new_page(**SCREENS[screen] | options)
        page.set_default_timeout(120_000)
        page.on("pageerror", faults.append)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        local = ("file:", "data:", "blob:", "http://127.0.0.1:")
        page.on("request", lambda request: request.url.startswith(local) or faults.append(request.url))
        return page

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        yield new_page
        browser.close()
    assert not faults


@pytest.fixture
def page(new_page):
    return new_page("desk")


@pytest.fixture
def phone(new_page):
    """Upright, with touch and a dark theme."""
    return new_page("phone")
