"""A page in headless Chromium that can reach this machine only."""

import shutil
from contextlib import contextmanager

LOCAL_URL_PREFIXES = ("http://127.0.0.1:", "file:", "data:", "blob:")
CHROMIUM_FLAGS = (
    "--enable-unsafe-swiftshader",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)


@contextmanager
def open_page(width=1100, height=700):
    """Yield a Playwright page. It records script errors in `errors`, and blocked requests in `external_urls`."""
    from playwright.sync_api import sync_playwright

    executable = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert executable, "These tests need Chromium on PATH."
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=executable, args=CHROMIUM_FLAGS)
        page = browser.new_page(viewport={"width": width, "height": height})
        page.errors, page.external_urls = [], []
        page.on("pageerror", lambda error: page.errors.append(error))
        page.route(
            lambda url: not url.startswith(LOCAL_URL_PREFIXES),
            lambda route: (page.external_urls.append(route.request.url), route.abort()),
        )
        yield page
        browser.close()
