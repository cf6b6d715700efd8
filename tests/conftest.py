import gc
import os
import shutil

import pytest
from hypothesis import HealthCheck, settings
from programs import Fleet, Programs

from edgenet.fabric.transport.brokers.local import LocalBroker, find_mosquitto

# Torch's threads spin while they wait for each other, which makes a build ten times slower on busy cores.
os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """With torch loaded, each full garbage collection would take a second, and an export would set off many."""
    gc.freeze()
    gc.set_threshold(30_000)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture
def fleet(programs, broker):
    return Fleet(programs, broker)


@pytest.fixture
def programs(tmp_path):
    with Programs(tmp_path) as running:
        yield running


@pytest.fixture
def mosquitto():
    if not find_mosquitto():
        pytest.skip("Mosquitto is not installed")


@pytest.fixture(params=["mosquitto", "amqtt"])
def broker_kind(request):
    if request.param == "mosquitto":
        request.getfixturevalue("mosquitto")
    return request.param


@pytest.fixture(scope="session")
def broker():
    """Mosquitto if it is installed. Tests keep apart by their fleet's name."""
    with LocalBroker() as local:
        yield local.address


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        yield browser


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 1280, "height": 1000}, permissions=["clipboard-read"]) as context:
        yield context.new_page()
