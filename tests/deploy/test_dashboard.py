"""The dashboard in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.running import GREETING, config_of
from tests.support.samples import tool

pytestmark = pytest.mark.deploy
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
MARKUP = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=30_000)


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page, errors = browser.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        browser.close()
    assert errors == []


def send(page, text, mode):
    page.get_by_label("Mode", exact=True).select_option(mode)
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").click()


def test_key_chat_charts_and_buttons(page, start):
    gateway = start(config_of(api_keys=["sesame"]), key="sesame").ready()
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(gateway.url)
    for key, shown in (("wrong", "#key-problem"), ("sesame", "main")):
        page.locator("#key").fill(key)
        page.get_by_role("button", name="Open").click()
        expect(page.locator(shown)).to_be_visible()
    send(page, "hi", "thinking")
    expect(page.locator(".answer")).to_have_text(GREETING)
    expect(page.locator(".thought")).to_contain_text("step298")
    expect(page.locator("#requests tr")).to_contain_text(["thinking"])
    expect(page.locator(".chart strong").nth(1)).to_contain_text("%")
    expect(page.locator(".argv")).to_contain_text("--spec-type draft-mtp")
    expect(page.locator("#log")).to_contain_text("model loaded")
    for button, state in (("Unload", "stopped"), ("Load", "ready")):
        page.get_by_role("button", name=button, exact=True).click()
        expect(page.locator(".model .state")).to_have_text(state)
    assert all(url.startswith(gateway.url) for url in fetched)


def test_model_output_and_log_lines_are_text(page, serve):
    gateway = serve(models={"tiny": {}, MARKUP: {"model": "absent.gguf"}})
    gateway.post(model=MARKUP)
    gateway.post(response_format={"type": MARKUP}, tools=[tool()])
    forced = {"grammar": f'root ::= "{MARKUP}"'}
    page.route(
        "**/chat/completions",
        lambda route: route.continue_(post_data=route.request.post_data_json | forced),
    )
    page.goto(gateway.url)
    send(page, MARKUP, "instruct")
    for place in (".answer", ".question", "#log", ".model .problem >> nth=1", "#requests"):
        expect(page.locator(place)).to_contain_text(MARKUP)
    assert page.locator("img").count() == 0


def test_dark_and_at_phone_width(page, gateway):
    gateway.chat()
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(gateway.url)
    page.get_by_text("Command line and adjustments").first.click()
    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(
            page.locator("body").evaluate("body => getComputedStyle(body).backgroundColor")
        )
    assert (len(backgrounds), page.locator("html").evaluate("html => html.scrollWidth")) == (2, 360)
