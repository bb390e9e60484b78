import json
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

import derand_torch as dr
from derand_torch.app.output.canvas import panels, png, style
from derand_torch.app.settings.config import options

FEATURE = "<img src=x onerror=document.title=1>"
TARGET = "$\\nosuchcommand{x}$"
GROUPS = [
    "<script>document.title=2</script>",
    "_a $\\frac$ 女性",
    "المتقدمون",
    "Native Hawaiian or Other Pacific Islander, not Hispanic or Latino, alone",
    "Unbroken" * 12,
    *(f"town {number}" for number in range(25)),
]
QUICK = ["trainer.max_steps=30", "out=run"]
ONE_DRAW = ["strategy=hashing", "strategy.strict=false"]
A4_TEXT = 680  # pixels between the margins
OUTSIDE = """() => [...document.querySelectorAll('td, th, img, p, dd, h1, h2, h3')].filter(each =>
    each.getBoundingClientRect().right > innerWidth || each.scrollWidth > each.clientWidth + 1).length"""


def html(name):
    (body,) = re.findall(rf'<section id="{name}">(.*?)</section>', Path("run/report.html").read_text(), re.S)
    return body


def plain(markup):
    return " ".join(unescape(re.sub("<.*?>", " ", markup)).split())


def section(name):
    """The text of one section of the report."""
    return plain(html(name))


def lines(name):
    """The lines of a section's tables: each one's name, and its cells by their labels."""
    for line in re.findall("<tr.*?</tr>", html(name), re.S):
        if cells := re.findall('<td data-label="(.*?)".*?>(.*?)</td>', line, re.S):
            first = re.search("<td>(.*?)</td>", line, re.S)[1]
            yield plain(first), {unescape(label): plain(text) for label, text in cells}


def plots():
    for path in Path("run/plots").iterdir():
        assert np.asarray(Image.open(path)).std() > 0
    return {path.stem for path in Path("run/plots").iterdir()}


def shows(text, value):
    """Whether the figure at the start of `text` is `value`, to the digits that it has."""
    digits, percent = re.match(r"\s*([+-]?[\d.]+)(%?)", text).groups()
    scale = 100 if percent else 1
    return abs(float(digits) - value * scale) <= 0.5001 * 10.0 ** -len(digits.partition(".")[2])


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_a_browser_shows_every_name_as_text_beside_its_rate_and_fetches_nothing(derand):
    playwright = pytest.importorskip("playwright.sync_api")
    x, y, _ = people(1800)
    columns = {FEATURE: x[:, 0], "savings": x[:, 1], "g": GROUPS * 60, TARGET: y}
    pd.DataFrame(columns).to_csv("odd.csv", index=False)
    table = ["dataset=table", "dataset.path=odd.csv", f"dataset.target={TARGET}", "dataset.groups=[g]"]
    assert (
        derand("train", *table, "task=demographic_parity", *ONE_DRAW, "trainer.max_steps=10", "out=run")[0]
        == 0
    )

    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        fetched = []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(address := Path("run/report.html").resolve().as_uri())
        assert fetched == [address]
        assert page.locator("script, details").count() == 0
        assert page.eval_on_selector_all("img", "all => all.map(each => each.naturalWidth > 0)") == [True] * 3
        for media, width in (("screen", 390), ("screen", 1280), ("print", A4_TEXT)):
            page.emulate_media(media=media)
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate(OUTSIDE) == 0
            assert all(name in page.inner_text("body") for name in (FEATURE, TARGET))
            shown = page.locator("#rates tr").all_inner_texts()
            assert all(any(name in line and "%" in line for line in shown) for name in GROUPS)
            proof = page.locator("#verdict .proof").bounding_box()
            assert proof["y"] + proof["height"] < 800
    assert plots() == {"rates", "training", "frontier"}


def test_plots_keep_names_as_text():
    with style():
        (axes,) = panels(1)
        axes.set_xlabel(TARGET)
        png(axes, [(axes.plot([0, 1])[0], GROUPS[1])])
    assert {TARGET, GROUPS[1]} <= {text.get_text() for text in axes.figure.findobj(Text)}


TASKS = {
    "demographic_parity": (["model=boosted"], "rates", "It estimates sex from the other columns"),
    "equal_opportunity": (["dataset.split=[0.6,0,0.4]", "dataset.weight=w"], "rates", "true repaid is “yes”"),
    "equalized_odds": ([], "rates", "true repaid is “no” differs by at most 0.02 between groups of sex."),
    "roc_matching": (
        ["task.fprs=[0.1,0.3]"],
        "roc",
        "at the 30% setting, differs by at most 0.01 between all",
    ),
    "histogram_matching": (["task.bins=2"], "histogram", "predicted repaid of 0.5 or more differs"),
    "gmean": ([], "classes", "has no constraints"),
    "custom": (
        ["task.constraints=[precision() >= 0.7]"],
        "rates",
        "“yes” decisions that are right is at least",
    ),
}


def test_the_next_test_covers_every_task():
    assert set(TASKS) == set(options("task"))


@pytest.mark.parametrize("task", TASKS)
def test_a_figure_has_one_value_wherever_it_is_shown(derand, table, runs, task):
    settings, plot, words = TASKS[task]
    pd.read_csv("loans.csv").assign(w=[1, 3] * 900).to_csv("loans.csv", index=False)
    code, printed, _ = derand(
        "train", *table, f"task={task}", "dataset.protected=Female", *ONE_DRAW, *settings, *QUICK
    )
    assert code == 0
    assert plot in plots() and "orderliness" not in plots()
    assert words in section("verdict")
    assert not re.search(r"head=|group=|\(\)", section("verdict").partition("Warnings")[0] + section("rates"))

    results = pd.read_csv("run/results.csv", float_precision="round_trip")
    (run,) = runs()
    report = {name.split()[0]: cells for name, cells in lines("strategies")}
    objective = run.data.tags["objective"].rpartition(" (")[0]
    constrained = task != "gmean"
    for method, rows in results.groupby("method"):
        prefix = "" if method == "hashing" else f"{method}/"
        for row in rows.set_index("split").drop(columns="method").stack().dropna().items():
            assert run.data.metrics[prefix + "/".join(row[0])] == row[1]
        test = rows.iloc[-1]
        by_split = ["objective", "violation"] if constrained else ["objective"]
        expected = [*rows[by_split].to_numpy().ravel(), test.drift, test.orderliness, test.disparity]
        expected = [value for value in expected if not np.isnan(value)]
        (line,) = re.findall(rf"^ {method} +(.*)", printed, re.M)
        figures = re.findall(r"[+-]?[\d.]+%?", re.split("met|unmet", line)[0])
        assert all(shows(text, value) for text, value in zip(figures, expected, strict=True))
        named = {f"{row.split} {objective}": row.objective for row in rows.itertuples()}
        named |= {f"{row.split} violation": row.violation for row in rows.itertuples()}
        named |= {f"test {name}": test.get(name, np.nan) for name in ("disparity", "drift", "fpr_error")}
        named["orderly"] = test.orderliness
        for label, text in report[method].items():
            assert np.isnan(named[label]) if text == "–" else shows(text, named[label])

    train, *_, test = results[results.method == "hashing"].itertuples()
    entry = json.loads(Path("run/certificate.json").read_text())["strategies"]["hashing"]
    assert (entry["objective"]["value"], entry["drift"]["observed"]) == pytest.approx(
        (test.objective, test.drift)
    )
    assert entry["verdict"] == run.data.tags["certificate"]
    assert entry["checksum"] in section("identity")
    *certified, (_, strategy) = lines("certificate")
    assert shows(strategy["drift"], test.drift)
    (cost,) = re.findall("^On the test rows .* is (.*), against (.*) for the unconstrained.*", printed, re.M)
    free = results[results.method == "unconstrained"].iloc[-1]
    assert shows(cost[0], test.objective) and shows(cost[1], free.objective)
    assert f"is {cost[0]}, against {cost[1]}" in section("verdict")

    excesses = []
    checks = zip(entry["constraints"], lines("verdict"), certified, strict=True)
    for check, (_, first), (_, detail) in checks:
        assert shows(first["this model, test"], check["value"]) and shows(detail["measured"], check["value"])
        assert first["proven for new data"].startswith(detail["proven"])
        assert float(detail["proven"].split()[-1]) == pytest.approx(check["proven"], rel=0.01)
        assert detail["verdict"] == check["verdict"]
        if len(entry["constraints"]) <= 4:
            assert f"test {first['this model, test']}; new data {detail['proven']}," in printed
        excesses.append((check["value"] - check["limit"]) * (1 if check["relation"] == "<=" else -1))
    assert max(excesses, default=0) == pytest.approx(test.violation)
    if constrained:
        assert strategy["proven violation"] in printed
        unmet = any("unmet" in cells["this model, training"] for _, cells in lines("verdict"))
        assert unmet == (train.violation > 0) == (run.data.tags["constraints"] == "unmet")


def test_rates_and_shares_are_those_of_the_saved_models_decisions(derand, table):
    assert derand("train", *table, "task.slack=0.9", "strategy=auto", *QUICK)[0] == 0
    assert section("verdict").startswith("The model meets its constraints, and the test rows prove them")
    frame = pd.read_csv("loans.csv")[pd.read_csv("run/splits.csv")["split"] == "test"]
    decided = dr.load("run/models/auto").decide(frame, score=True, reasons=1)
    accepted = decided["prediction"] == "yes"
    assert f"It decides “yes” for {accepted.mean():.1%} of the test rows" in section("verdict")
    rates = accepted.groupby([frame["repaid"], frame["sex"]]).agg(["mean", "size"])
    expected = {
        (sex, f"{size}", f"{mean:.1%}")
        for (_, sex), (mean, size) in zip(rates.index, rates.itertuples(index=False), strict=True)
    }
    assert expected < {(name, cells["rows"], cells["after"]) for name, cells in lines("rates")}
    assert decided["score"].mean() == pytest.approx((frame["repaid"] == "yes").mean(), abs=0.06)
    assert set(decided["reason_1"]) <= {*frame.columns[:5], ""}


def test_unmet_constraints_lead_the_report_of_a_run_without_groups(derand, table):
    impossible = ["task=custom", "task.constraints=[tpr() >= 0.99, fpr() <= 0.01, error() <= 1]"]
    model = ["model=thresholds", "model.score=savings", "strategy=hashing"]
    assert derand("train", *table[:-1], *impossible, *model, "out=run")[0] == 0
    assert section("verdict").startswith("The model misses 2 of its 3 constraints on the training rows.")
    assert [cells["this model, training"].split()[1] for _, cells in lines("verdict")] == [
        "unmet",
        "unmet",
        "met",
    ]
    assert "cannot all be met" in section("verdict")
    assert plots() == {"rates", "training", "frontier"}


def test_a_model_that_only_memorised_its_rows_is_said_to_fail_on_new_data(derand):
    random = np.random.default_rng(0)
    noise = pd.DataFrame(random.normal(size=(270, 150)).round(2)).add_prefix("x")
    noise.assign(y=random.integers(2, size=270)).to_csv("noise.csv", index=False)
    table = ["dataset=table", "dataset.path=noise.csv", "dataset.target=y"]
    task = ["task=custom", "task.constraints=[error() <= 0.1]"]
    assert derand("train", *table, *task, "strategy=threshold", *QUICK)[0] == 0
    assert "on the training rows, but the test rows refute it for new data." in section("verdict")
    assert "task.confidence=0.9" in section("verdict")


def test_a_hundred_groups_are_all_listed_and_those_furthest_apart_are_named(derand, table):
    frame = pd.read_csv("loans.csv")
    frame.assign(sex=[f"town {row % 100}" for row in frame.index]).to_csv("loans.csv", index=False)
    settings = ["task=demographic_parity", "dataset.min_group_size=1", "trainer.max_steps=5"]
    code, printed, _ = derand("train", *table, *settings, *ONE_DRAW, "out=run")
    assert code == 0
    assert {name for name, _ in lines("rates")} >= {f"town {town}" for town in range(100)}
    assert Image.open("run/plots/rates.png").height < 800
    ((split, low, high),) = re.findall(
        r"apart on the (\w+) rows are “town \d+” \((\S+) of .*\((\S+) of", printed
    )
    ((_, cells),) = lines("verdict")
    assert float(high) - float(low) == pytest.approx(
        float(cells[f"this model, {split}"].split()[0]), abs=2e-4
    )
