"""Takes the manual's pictures from fresh runs on Adult: the report, the dashboard and the plots."""

import argparse
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

from derand_torch.app import cli

IMAGES = Path(__file__).resolve().parents[2] / "docs" / "images"
WINDOW = {"width": 1400, "height": 800}
# Each plot, with the settings of the run that draws it and its name there.
PLOTS = {
    "strategies": ([], "orderliness"),
    "roc": (["task=roc_matching", "+strategy=varbin"], "roc"),
    "histogram": (["task=histogram_matching", "+strategy=varbin"], "histogram"),
}


def train(*overrides: str) -> None:
    if code := cli.main(["train", *overrides]):
        sys.exit(code)


@contextmanager
def browser() -> Iterator[Page]:
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium")).new_page(viewport=WINDOW)


def dashboard() -> None:
    train("-m", "+strategy=threshold,hashing,varbin,balanced", "seed=0,1", "tracking.experiment=sweep")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "derand_torch", "ui", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            link = next(line for line in server.stdout or () if line.startswith("sweep: ")).split()[1]
            with browser() as page:
                page.set_default_timeout(120_000)
                page.goto(f"{link}&compareRunsMode=CHART")
                page.locator(".scatterlayer .point").first.wait_for()
                for notice in page.get_by_role("button", name=re.compile("^(Close|Dismiss|Got it)")).all():
                    notice.dispatch_event("click")
                page.wait_for_timeout(2000)  # the charts fade in
                page.screenshot(path=IMAGES / "dashboard.png")
        finally:
            server.terminate()


def report() -> None:
    train("+strategy=varbin", "out=report")
    with browser() as page:
        page.set_viewport_size(WINDOW | {"width": 1120})
        page.goto(Path("report/report.html").resolve().as_uri())
        page.screenshot(path=IMAGES / "report.png")


def plots() -> None:
    for name, (overrides, plot) in PLOTS.items():
        train(*overrides, f"out={name}")
        shutil.copyfile(f"{name}/plots/{plot}.png", IMAGES / f"{name}.png")


if __name__ == "__main__":
    pictures = {each.__name__: each for each in (dashboard, report, plots)}
    parser = argparse.ArgumentParser(prog="scripts/screenshots", description=__doc__)
    parser.add_argument("--only", choices=pictures, help="by default all")
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for name in [only] if only else pictures:
            pictures[name]()
