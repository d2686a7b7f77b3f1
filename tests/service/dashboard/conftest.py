import pytest
from playwright.sync_api import expect

from tests.service.client import Api
from tests.service.dashboard.browser import complaints_of, find_chromium, open_browser
from tests.service.servers import Server, fake_settings

PATIENCE_MS = 90_000
_NO_PLOTLY = "Plotly = {react: async element => Object.assign(element, {data: [], on() {}}), Plots: {resize() {}}}"


@pytest.fixture(scope="module")
def browser():
    chromium = find_chromium()
    if chromium is None:
        pytest.skip("There is no chromium on the PATH.")
    expect.set_options(timeout=PATIENCE_MS)
    with open_browser(chromium) as opened:
        yield opened


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 1440, "height": 1000}) as context:
        context.set_default_timeout(PATIENCE_MS)
        yield context.new_page()


@pytest.fixture
def without_plots(page):
    """Starting Plotly takes seconds, which a test that reads only text can save."""
    page.route("**/plotly.min.js", lambda route: route.fulfill(body=_NO_PLOTLY))


@pytest.fixture
def complaints(page):
    """Must be empty when the test ends. A test that provokes one looks at it and clears the list."""
    found = complaints_of(page)
    yield found
    assert found == []


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A server with the fake engine, whose home the tests may write made-up jobs into."""
    with Server(fake_settings(tmp_path_factory.mktemp("home"))) as running:
        yield running


@pytest.fixture
def api(site):
    with Api(site.url) as client:
        yield client
