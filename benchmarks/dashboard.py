"""How long the page of a job with 2,000 trials and 120 groups takes to become usable.

    python -m benchmarks.dashboard

Usable means that the table is filled and both plots are drawn. Each load starts with an empty browser cache;
"usable again" is a second visit in the same tab.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import Browser

from service.settings import Settings
from tests.service.dashboard.browser import complaints_of, find_chromium, open_browser
from tests.service.servers import Server
from tests.service.synthetic import synthetic_job

TARGET_SECONDS = 2.0
DRAWN = "n => document.querySelectorAll('#tradeoff .point').length >= n && !!document.querySelector('#history .point')"


def time_page(browser: Browser, url: str, trials: int) -> dict[str, float]:
    with browser.new_context(viewport={"width": 1440, "height": 900}) as context:
        page = context.new_page()
        complaints = complaints_of(page)
        started = time.perf_counter()
        page.goto(url, wait_until="commit")
        page.wait_for_selector("#trials tbody tr")
        table = time.perf_counter() - started
        # Polled on animation frames, so the clock runs until the plots have been painted.
        page.wait_for_function(DRAWN, arg=trials)
        usable = time.perf_counter() - started
        page.wait_for_selector("#importances table", timeout=120_000)
        importances = time.perf_counter() - started
        started = time.perf_counter()
        page.locator("#trials").get_by_role("link", name="Speed-up").click()
        page.wait_for_selector("th[aria-sort]:has-text('Speed-up')")
        sort = time.perf_counter() - started
        started = time.perf_counter()
        page.goto(url, wait_until="commit")
        page.wait_for_function(DRAWN, arg=trials)
        again = time.perf_counter() - started
        if complaints:
            sys.exit(f"The browser complained: {complaints}")
        return {"table": table, "usable": usable, "importances": importances, "a sort": sort, "usable again": again}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--groups", type=int, default=120)
    parser.add_argument("--loads", type=int, default=5)
    given = parser.parse_args()
    chromium = find_chromium() or sys.exit("This needs chromium on the PATH.")
    with tempfile.TemporaryDirectory() as home:
        settings = Settings(home=Path(home), log_level="warning")
        job = synthetic_job(trials=given.trials, groups=given.groups).store(settings)
        with Server(settings, workers=0) as server, open_browser(chromium) as browser:
            loads = [time_page(browser, f"{server.url}/jobs/{job}", given.trials) for _ in range(given.loads)]
            print(f"{given.trials} trials, {given.groups} groups, Chromium {browser.version}, {given.loads} loads")
    for step in loads[0]:
        seconds = [load[step] for load in loads]
        print(f"{step:12} median {statistics.median(seconds):.2f} s, slowest {max(seconds):.2f} s")
    if statistics.median(load["usable"] for load in loads) > TARGET_SECONDS:
        sys.exit(f"The page took more than {TARGET_SECONDS:g} s to become usable.")


if __name__ == "__main__":
    main()
