import re
import shutil
from html import unescape
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import people
from matplotlib.text import Text
from PIL import Image

from derand_torch.app.report.canvas import panels, png, style

FEATURE, TARGET = "<img src=x onerror=document.title=1>", "$\\nosuchcommand{x}$"
GROUPS = ["<script>document.title=2</script>", "_a $\\frac$ 女性"]
QUICK = ["trainer.max_steps=30", "out=run"]


def section(name):
    """The text of one section of the report."""
    (body,) = re.findall(
        rf'<section id="{name}".*?>(.*?)</section>', Path("run/report.html").read_text(), re.S
    )
    return " ".join(unescape(re.sub("<.*?>", " ", body)).split())


def plots():
    for path in Path("run/plots").iterdir():
        assert np.asarray(Image.open(path)).std() > 0
    return {path.stem for path in Path("run/plots").iterdir()}


def result(method, split="test"):
    return pd.read_csv("run/results.csv").set_index(["method", "split"]).loc[method, split]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_a_browser_shows_hostile_names_as_text_and_fetches_nothing(derand):
    playwright = pytest.importorskip("playwright.sync_api")
    x, y, group = people(1800)
    columns = {FEATURE: x[:, 0], "savings": x[:, 1], "g": np.array(GROUPS)[group], TARGET: y}
    pd.DataFrame(columns).to_csv("odd.csv", index=False)
    table = ["dataset=table", "dataset.path=odd.csv", f"dataset.target={TARGET}", "dataset.groups=[g]"]
    assert derand("train", *table, *QUICK)[0] == 0

    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page, fetched = browser.new_page(viewport={"width": 420, "height": 800}), []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(address := Path("run/report.html").resolve().as_uri())

        assert fetched == [address]
        assert page.locator("script").count() == 0
        assert all(name in page.inner_text("body") for name in (FEATURE, TARGET, *GROUPS))
        assert page.eval_on_selector_all("section", "all => all.map(each => each.id)") == [
            *(
                "verdict",
                "strategies",
                "rates",
                "training",
                "orderliness",
                "frontier",
                "certificate",
                "columns",
            )
        ]
        assert page.eval_on_selector_all("img", "all => all.map(each => each.naturalWidth > 0)") == [True] * 4
        assert page.evaluate("document.documentElement.scrollWidth") <= 420
        chosen = page.locator("#strategies .chosen td").all_inner_texts()
        assert chosen[0].startswith("auto")
        assert chosen[1:4] == [f"{result('auto', split).objective:.4f}" for split in ("train", "val", "test")]
    assert plots() == {"rates", "training", "orderliness", "frontier"}


def test_plots_keep_names_as_text():
    with style():
        (axes,) = panels(1)
        axes.set_xlabel(TARGET)
        png(axes, [(axes.plot([0, 1])[0], GROUPS[1])])
    assert {TARGET, GROUPS[1]} <= {text.get_text() for text in axes.figure.findobj(Text)}


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("roc_matching", {"roc", "training", "orderliness", "frontier"}),
        ("histogram_matching", {"histogram", "training", "orderliness", "frontier"}),
        ("gmean", {"classes", "orderliness"}),
    ],
)
def test_each_task_has_its_own_plot(derand, table, task, expected):
    assert (
        derand("train", *table, f"task={task}", "dataset.protected=Female", "strategy=varbin", *QUICK)[0] == 0
    )
    assert plots() == expected
    assert f"{result('varbin').objective:.4f}" in section("verdict")
    assert ("has no constraints" in section("verdict")) == (task == "gmean")


def test_unmet_constraints_lead_the_report_of_a_run_without_groups_or_training(derand, table):
    impossible = ["task=custom", "task.constraints=[tpr() >= 0.99, fpr() <= 0.01]"]
    model = ["model=thresholds", "model.score=savings", "strategy=hashing"]
    assert derand("train", *table[:-1], *impossible, *model, "out=run")[0] == 0
    assert section("verdict").startswith("The model misses its constraints on the training rows.")
    assert "Exceeded on the training rows: " in section("verdict")
    assert "cannot all be met" in section("verdict")
    assert plots() == {"rates", "orderliness", "frontier"}


def test_constraints_that_the_test_rows_confirm_are_said_to_hold(derand, table):
    assert derand("train", *table, "task.slack=0.9", "strategy=hashing", *QUICK)[0] == 0
    assert section("verdict").startswith("The model meets its constraints, and they hold on new data.")
    assert "the test rows confirm 2 of its 2 constraints" in section("verdict")


def test_a_model_that_only_memorised_its_rows_is_said_to_fail_on_new_data(derand):
    random = np.random.default_rng(0)
    noise = pd.DataFrame(random.normal(size=(270, 150)).round(2)).add_prefix("x")
    noise.assign(y=random.integers(2, size=270)).to_csv("noise.csv", index=False)
    table = ["dataset=table", "dataset.path=noise.csv", "dataset.target=y"]
    task = ["task=custom", "task.constraints=[error() <= 0.1]"]
    assert derand("train", *table, *task, "strategy=threshold", *QUICK)[0] == 0
    assert "on the training rows, but not on new data." in section("verdict")
    assert "task.confidence=0.9" in section("verdict")


def test_a_hundred_groups_are_all_listed_and_their_plot_stays_small(derand, table):
    frame = pd.read_csv("loans.csv")
    frame.assign(sex=[f"town {row % 100}" for row in frame.index]).to_csv("loans.csv", index=False)
    settings = [
        "task=demographic_parity",
        "dataset.min_group_size=1",
        "strategy=hashing",
        "trainer.max_steps=5",
    ]
    assert derand("train", *table, *settings, "out=run")[0] == 0
    assert all(f"positive_rate(group='town {town}')" in section("rates") for town in range(100))
    assert Image.open("run/plots/rates.png").height < 800
