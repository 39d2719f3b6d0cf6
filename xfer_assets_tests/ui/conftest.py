"""Headless Chromium fixtures. Requests to hosts other than 127.0.0.1 are aborted."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from xfer_assets_tests.ui.browsing import TIMEOUT_SECONDS, take_screenshot

CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
CHROMIUM_FLAGS += ["--disable-background-networking", "--disable-component-update"]
ACTION_TIMEOUT_MILLISECONDS = TIMEOUT_SECONDS * 500

expect.set_options(timeout=ACTION_TIMEOUT_MILLISECONDS)


@pytest.fixture(scope="session")
def browser():
    executable_path = shutil.which("chromium") or pytest.fail("The UI tests require the executable `chromium` on PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path, args=CHROMIUM_FLAGS)


@pytest.fixture
def page(browser, request):
    with browser.new_context(viewport={"width": 1600, "height": 1000}) as context:
        context.route(re.compile(r"^(?!http://127\.0\.0\.1:)"), lambda route: route.abort())
        context.set_default_timeout(ACTION_TIMEOUT_MILLISECONDS)
        page = context.new_page()
        yield page
        take_screenshot(page, request.node.name)
