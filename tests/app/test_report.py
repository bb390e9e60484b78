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
from derand_torch.app.settings.files import options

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
@pytest.mark.usefixtures("with_plots")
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
@pytest.mark.usefixtures("with_plots")
def test_a_figure_has_one_value_wherever_it_is_shown(derand, table, runs, task):
    settings, plot, words = TASKS[task]
    pd.read_csv("loans.csv").assign(w=[1, 3] * 900).to_csv("loans.csv", index=False)
    code, printed, _ = derand(
        "train", *table, f"task={task}", "dataset.protected=Female", *ONE_DRAW, *settings, *QUICK
    )
    assert code == 0
    assert plot in plots() and "orderliness" not in plots()
    assert words in section("verdict")
    has_validation = task not in ("demographic_parity", "equal_opportunity")
    assert ("<th>val</th>" in html("strategies")) == ("train / val / test" in printed) == has_validation
    assert not re.search(r"head=|group=|\(\)", section("verdict").partition("Warnings")[0] + section("rates"))

    results = pd.read_csv("run/results.csv")
    (run,) = runs()
    report = {name.split()[0]: cells for name, cells in lines("strategies")}
    objective = run.data.tags["objective"].rpartition(" (")[0]
    constrained = task != "gmean"
    for method, rows in results.groupby("method"):
        prefix = "" if method == "hashing" else f"{method}/"
        for row in rows.set_index("split").drop(columns="method").stack().dropna().items():
            assert run.data.metrics[prefix + "/".join(row[0])] == pytest.approx(row[1], abs=1e-12)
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
    settings = ["task.slack=0.9", "strategy=auto", "fail_on=[unmet,fails,unproven]"]
    assert derand("train", *table, *settings, *QUICK)[0] == 0
    assert section("verdict").startswith("The model meets its constraints, and the test rows prove them")
    assert "A limit of 0.9 on a share is 90 percentage points." in section("verdict")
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
    for table in re.findall('<table class="rates">.*?</table>', html("rates"), re.S):
        end = float(re.search(r'left: 100.0%">([\d.]+)%<', table)[1])
        places = [float(place) * end / 100 for place in re.findall(r'after" style="left: ([\d.]+)%', table)]
        values = [float(value) for value in re.findall(r'data-label="after".*?>([\d.]+)%', table)]
        assert values and places == pytest.approx(values, abs=0.11)  # each dot is where the scale says
    assert decided["score"].mean() == pytest.approx((frame["repaid"] == "yes").mean(), abs=0.06)
    assert set(decided["reason_1"]) <= {*frame.columns[:5], ""}


@pytest.mark.usefixtures("with_plots")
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
    assert "not recommended" in section("verdict") and "to ship" not in section("verdict")
    assert "frontier.at" not in section("verdict")  # no slack that the run tried would do
    assert plots() == {"rates", "training", "frontier"}


def test_a_model_that_only_memorised_its_rows_is_said_to_fail_on_new_data(derand):
    random = np.random.default_rng(0)
    noise = pd.DataFrame(random.normal(size=(270, 150)).round(2)).add_prefix("x")
    noise.assign(y=random.integers(2, size=270)).to_csv("noise.csv", index=False)
    table = ["dataset=table", "dataset.path=noise.csv", "dataset.target=y"]
    task = ["task=custom", "task.constraints=[error() <= 0.1]"]
    assert derand("train", *table, *task, "strategy=threshold", *QUICK)[0] == 0
    assert "on the training rows, but the test rows refute it for new data." in section("verdict")
    assert "not recommended" in section("verdict") and "to ship" not in section("verdict")


@pytest.mark.usefixtures("with_plots")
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


def first_lines(printed):
    """What the console says of the result before its table. The report's box must say the same."""
    found = printed.partition("\n\nObjective:")[0].rpartition("\n\n")[2].splitlines()
    assert section("verdict").startswith(found[0])
    assert all(line in section("verdict") for line in found)
    return " ".join(found)


def figures_on(split, out="run"):
    return pd.read_csv(f"{out}/results.csv").query(f"split == '{split}'").set_index("method")


def rare_events(strength, seed, rows=3000):
    """Writes a table in which about one row in 25 has the event, and returns the overrides for it."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(rows, 4)).round(2)).add_prefix("x")
    risk = strength * frame["x0"] + random.logistic(size=rows)
    frame["event"] = (risk > risk.quantile(0.96)).astype(int)
    frame["team"] = random.choice(["east", "west"], rows)
    frame.to_csv("events.csv", index=False)
    return ["dataset=table", "dataset.path=events.csv", "dataset.target=event", "dataset.groups=[team]"]


@pytest.mark.parametrize("model", ["linear", "boosted"])
def test_a_constant_model_is_named_first_with_an_objective_that_helps(derand, model):
    command = ["train", *rare_events(0.7, seed=0), f"model={model}", "strategy=threshold", "overwrite=true"]
    said = first_lines(derand(*command, *QUICK)[1])
    frame = pd.read_csv("events.csv")[pd.read_csv("run/splits.csv")["split"] == "test"]
    assert set(dr.load("run/models/threshold").predict(frame)) == {0}
    assert said.startswith("The model is constant: it decides “0” for every test row.")
    assert "not recommended" in said and "to ship" not in section("verdict")

    advice = re.search(r"set (task.objective='.*?')", said)[1]
    assert "constant" not in first_lines(derand(*command, *QUICK, advice)[1])
    decided = dr.load("run/models/threshold").predict(frame)
    rates = pd.Series(decided).groupby(frame["event"].to_numpy()).mean()
    assert rates[1] > rates[0] + 0.1
    assert f"Its accuracy is {(decided == frame['event']).mean():.1%}, against" in section("verdict")


def test_a_model_is_called_less_fair_exactly_when_its_test_gap_is_larger(derand):
    """The groups differ on the training rows only, so making up for that there tilts the test rows."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"part": ["train", "val", "test"] * 800, "team": ["east", "west"] * 1200})
    frame["home"] = (frame["team"] == "east").astype(int)
    command = ["dataset=table", "dataset.path=t.csv", "dataset.target=y", "dataset.groups=[team]"]
    command += ["dataset.split=part", "task=demographic_parity", "strategy=auto", "overwrite=true", *QUICK]
    for differing, is_less_fair in ((["train"], True), (["train", "val", "test"], False)):
        frame["x"] = random.normal(size=len(frame)) + frame["home"] * frame["part"].isin(differing)
        frame["y"] = (frame["x"] + random.normal(size=len(frame)) > 0.5).astype(int)
        frame.to_csv("t.csv", index=False)
        said = first_lines(derand("train", *command)[1])
        own, free = figures_on("test").disparity[["auto", "unconstrained"]]
        assert (own > free) == ("less fair" in said) == ("not recommended" in said) == is_less_fair
        if is_less_fair:
            assert f"its largest gap is {own:.4f}, against {free:.4f}." in said
            assert "to ship" not in section("verdict")


def test_the_slack_that_a_miss_advises_is_met_and_only_then_is_there_a_model_to_ship(derand, table):
    frame = pd.read_csv("loans.csv")
    frame["guess"] = (frame["repaid"] == "yes") ^ (frame.index % 14 == 0)
    frame.assign(guess=frame["guess"] + frame["savings"] / 100).to_csv("loans.csv", index=False)
    command = ["train", *table[:-1], "task=custom", "task.constraints=[error() <= 0]", "strategy=auto"]
    command += ["model=thresholds", "model.score=guess", "out=run", "overwrite=true"]
    said = first_lines(derand(*command)[1])
    assert said.startswith("The model misses its constraint") and "to ship" not in section("verdict")
    advice = re.search(r"(frontier.at=\S+)\.$", said)[1]
    assert first_lines(derand(*command, advice)[1]).startswith("The model meets its constraint")
    assert "The model to ship is models/auto" in section("verdict")


def test_limits_that_force_a_constant_are_named_with_a_slack_that_helps(derand):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.normal(size=900)})
    frame.assign(y=frame["x"] + 0.3 * random.normal(size=900) > 0.7).to_csv("t.csv", index=False)
    command = ["train", "dataset=table", "dataset.path=t.csv", "dataset.target=y", "task=custom"]
    command += ["task.constraints=[positive_rate() <= 0]", "model=thresholds", "model.score=x"]
    command += ["strategy=auto", "out=run", "overwrite=true"]
    said = first_lines(derand(*command)[1])
    assert said.startswith("The model is constant")
    before = figures_on("test").objective["auto"]
    advice, promised = re.search(r"With (\S+), .* is (\S+)\.$", said).groups()
    assert "constant" not in first_lines(derand(*command, advice)[1])
    assert shows(promised, figures_on("train").objective["stochastic"])
    assert figures_on("test").objective["auto"] < before - 0.03


def test_a_miss_that_smoothing_chose_is_not_blamed_on_the_limit(derand):
    """One group has six events, and by chance all are hard to tell."""
    command = ["train", *rare_events(1.5, seed=0), "model=boosted", "strategy=auto", "task=equal_opportunity"]
    frame = pd.read_csv("events.csv")
    frame.loc[frame["event"] == 1, "team"] = "east"
    frame.loc[frame.query("event == 0 and -1 < x0 < 0").index[:6], ["event", "team"]] = 1, "west"
    frame.to_csv("events.csv", index=False)
    command += ["task.objective=0.5*fnr()+0.5*fpr()", "task.slack=0.01", "out=run", "overwrite=true"]
    said = first_lines(derand(*command)[1])
    assert said.startswith("The model misses its constraint") and "frontier.at" not in said
    advice = re.search(r"set (task.smoothing=\w+)", said)[1]
    assert figures_on("train").violation["stochastic"] > 0
    assert "smoothed" not in first_lines(derand(*command, advice)[1])
    assert figures_on("train").violation["stochastic"] <= 0


@pytest.mark.parametrize("objective", ["error()", "gmean()"])
def test_rates_that_read_alike_have_one_line(derand, table, objective):
    limits = '["gap(tpr())<=0.2","tpr(sex=Female)>=0.1","gap(tpr(label=yes))<=0.3"]'
    task = "task=custom", f"task.constraints={limits}", f"task.objective='{objective}'"
    code, _, err = derand("train", *table, *task, "strategy=threshold", *QUICK)
    assert code == 0, err
    names = [name for name, _ in lines("rates")]
    assert names.count("Female") == names.count("Male") == 1
    assert "the group" not in section("rates")
