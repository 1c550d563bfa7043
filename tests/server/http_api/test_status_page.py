"""The status page, in Chromium."""

import re

import pytest

from jaxserve import Client
from tests import tiny
from tests.programs import program
from tests.scripted import script
from tests.server.helpers import eventually, scripted_server

pytestmark = pytest.mark.slow

NO_NETWORK = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
NAME = "<img/src=x>"


def test_page_follows_the_load_and_streams_a_prompt(tiny_llama):
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    chromium = program("chromium")
    options = {"api_key": "k", "served_model_name": NAME, "max_num_seqs": 2, "num_pages": 16}
    with (
        scripted_server(tiny_llama, *tiny.flags(options)) as server,
        Client(server.address, api_key="k") as client,
        sync_playwright() as playwright,
    ):
        page = playwright.chromium.launch(executable_path=chromium, args=NO_NETWORK).new_page()
        asked, errors = [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(home := f"http://{server.http_address}/")
        expect(page.locator("#state")).to_have_text("Serving")
        expect(page.locator("#model")).to_have_text(NAME)
        expect(page.locator("#running b")).to_have_text("0")

        def send():
            page.get_by_role("button", name="Send").click()

        send()
        expect(page.get_by_role("alert")).to_contain_text("API key")
        page.get_by_label("API key").fill("k")
        page.get_by_label("Max tokens").fill("5")
        send()
        expect(page.locator("#answer")).to_have_text("FGHIJ")
        expect(page.locator("#timing")).to_contain_text("5 tokens in")
        page.get_by_label("As a chat").check()
        page.get_by_label("Max tokens").fill("3")
        send()
        expect(page.locator("#answer")).to_have_text("FGH")
        expect(page.get_by_role("alert")).to_have_text("")

        streams = [client.stream("a", cache_salt=script(delay=0.12)) for _ in range(2)]
        assert all(map(next, streams))
        send()
        for tile, text in {"running": "2", "waiting": "1", "itl": re.compile(r"^[23]\d0 ms$")}.items():
            expect(page.locator(f"#{tile} b")).to_have_text(text)
        for tile in "output", "ttft", "pool":
            expect(page.locator(f"#{tile} b")).to_have_text(re.compile("^[1-9]"))
        page.get_by_role("button", name="Stop").click()
        eventually(lambda: client.stats().waiting == 0, 5)

        server.process.kill()
        expect(page.locator("#state")).to_have_text("No answer from the server")
        assert not errors and all(url.startswith(home) for url in asked)
