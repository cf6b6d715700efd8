import json
import re
import shutil
import urllib.error
import urllib.request

import pytest
from playwright.sync_api import expect, sync_playwright
from programs import PATIENCE_S, Listener, until

from edgenet.transport.brokers.local import free_port

MESH = '[emulate]\nmodel_ms = 60\n[nodes.cam1]\nrole = "source"\n[nodes.nano2]\n[nodes.nano3]'
MARKUP = "<img src=x onerror=\"document.title='owned'\">[red]\x1b[2J"

expect.set_options(timeout=1000 * PATIENCE_S)


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        yield browser.new_page(viewport={"width": 1280, "height": 1000})


def dashboard(fleet, *words):
    server = fleet.programs.start("dashboard", fleet.file, "--port", 0, *words)
    return server, until(lambda: re.search(r"http://\S+", server.said()))[0]


def test_the_page_follows_a_run_and_a_killed_node_and_keeps_text_as_text(fleet, page):
    fleet.write(MESH)
    *_, nano3 = fleet.start("cam1", "nano2", "nano3")
    server, url = dashboard(fleet)
    asked, errors = [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.goto(url)
    expect(page.locator("#tiles")).to_contain_text("3 of 3")
    replay = fleet.programs.start("replay", fleet.file, "--rate", 40, "--count", 10**6)
    expect(page.locator("#map path.busy").first).to_be_attached()
    expect(page.locator("#recent tr")).to_have_count(13)
    expect(page.locator("#exits .bar")).to_have_count(4)
    nano3.kill()
    expect(page.locator("#map .offline")).to_have_attribute("data-node", "nano3")
    expect(page.locator("#alerts")).to_contain_text("Offline: nano3")
    replay.kill()
    with Listener(fleet.broker) as client:

        def is_shown():
            client.publish(f"{fleet.root}/cam1/input/{MARKUP.partition(chr(27))[0]}", b"?")
            page.wait_for_timeout(300)
            return "<img src=x" in page.locator("#recent").inner_text()

        until(is_shown)
    expect(page.locator("#reasons")).to_contain_text("bad_input")
    assert (page.locator("img").count(), page.title(), errors) == (0, f"{fleet.name} · edgenet", [])
    assert all(address.startswith(url) for address in asked)
    server.kill()
    expect(page.locator("#alerts")).to_contain_text("does not answer")


def test_it_serves_only_its_page_and_only_to_this_machine(fleet):
    fleet.write(MESH)
    refused = fleet.programs.run("dashboard", fleet.file, "--host", "0.0.0.0", "--port", free_port(), status=2)
    assert "--allow-anonymous" in refused.stderr
    _, url = dashboard(fleet)
    for path, host, status in (("fleet.json", "elsewhere.example", 403), ("../dashboard.py", "localhost", 404)):
        with pytest.raises(urllib.error.HTTPError, match=str(status)):
            urllib.request.urlopen(urllib.request.Request(url + path, headers={"Host": host}))


def test_figures_count_each_result_once_and_pass_over_rubbish(fleet):
    fleet.write(MESH)
    _, url = dashboard(fleet)
    with Listener(fleet.broker) as node:
        for rubbish in (b"{", b"\xff", b'{"id": 1}'):
            node.publish(f"{fleet.root}/cam1/results", rubbish)
        for number in [*range(100), *range(100)]:
            result = {"id": str(number), "input": "", "status": "ok", "exit": number % 2, "latency_ms": number + 1}
            node.publish(f"{fleet.root}/cam1/results", json.dumps(result).encode())
        late = {"id": "last", "input": "", "status": "dropped", "reason": "deadline"}
        node.publish(f"{fleet.root}/cam1/results", json.dumps(late).encode())
        seen = until(lambda: (one := json.load(urllib.request.urlopen(url + "fleet.json")))["reasons"] and one)
    assert seen["minute"] == {"statuses": {"ok": 100, "dropped": 1}, "p50_ms": 50, "p99_ms": 99}
    assert (seen["exits"], seen["reasons"]) == ([50, 50], {"deadline": 1})


def test_top_gives_the_essentials_and_lets_no_text_steer_the_terminal(fleet):
    fleet.write(MESH)
    fleet.start("cam1")
    state = fleet.state("cam1") | {"provider": MARKUP[-9:], "troubles": {"file": MARKUP}}
    top = fleet.programs.start("top", fleet.file)
    with Listener(fleet.broker) as node:
        until(lambda: node.publish(f"{fleet.root}/nano2/state", json.dumps(state).encode()) and top.poll() is not None)
    assert re.search(r"cam1 +online +0 +0.90.*\n.*nano2 +online.*\[red\].*\n *nano3 +offline", top.said())
    assert "\x1b" not in top.said()
