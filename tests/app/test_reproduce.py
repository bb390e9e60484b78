import os
import re
from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest

STUDIES = Path(__file__).parents[2] / "scripts" / "studies"
OUT = Path("outputs/reproduce")


@pytest.fixture
def reproduce(project, monkeypatch):
    monkeypatch.syspath_prepend(STUDIES)
    module = import_module("reproduce")
    module.obstacle.cache_clear()
    return module


def test_it_writes_our_figures_beside_the_papers_and_resumes(reproduce, runs):
    reproduce.main(["--quick", "--tables", "6"])
    (first,) = runs()
    reproduce.main(["--tables", "6", "--seeds", "2"])
    assert [run.data.params["seed"] for run in runs()] == ["0", "1"]
    assert runs()[0].info.run_id == first.info.run_id

    page = (OUT / "results.md").read_text(encoding="utf-8")
    results = pd.concat(map(pd.read_csv, OUT.glob("runs/*/results.csv"))).query("method == 'hashing'")
    train, test = (results.loc[results["split"] == split, "objective"] for split in ("train", "test"))
    ours = " | ".join(f"{seeds.mean():.3f} ± {seeds.std():.3f}" for seeds in (train, test))
    assert f"| Hashing | {ours} | 0.264 | 0.293 |" in page
    (plot,) = re.findall(r"!\[.*\]\((.*)\)", page)
    assert (OUT / plot).is_file()


@pytest.mark.parametrize("task", ["roc_matching", "histogram_matching"])
def test_the_protocol_side_by_side_gives_what_the_command_does(reproduce, derand, table, runs, task):
    """Few steps, since a hinge's kink soon turns a difference in rounding into another path."""
    settings = [f"task={task}", "dataset.protected=Female", "+experiment=paper", "trainer.max_steps=40"]
    settings += ["solver.every=2", "search.lr=[0.01,0.1]", "search.step_size=[0.1,1.0]"]
    assert derand("train", *table, *settings, "strategy=hashing", "out=run")[0] == 0
    results, grid = import_module("reproduce_protocol").run_protocol([*table, *settings])

    (chosen,) = grid[grid["chosen"]].itertuples()
    tags = runs()[0].data.tags
    assert (chosen.lr, chosen.step_size) == (float(tags["searched.lr"]), float(tags["searched.step_size"]))
    theirs = pd.read_csv("run/results.csv").query("method != 'unconstrained'").set_index(["method", "split"])
    theirs = theirs[["objective", "violation", "disparity", "drift"]]
    ours = results.set_index(["method", "split"]).loc[theirs.index, theirs.columns]
    pd.testing.assert_frame_equal(ours, theirs, atol=1e-5)


@pytest.mark.skipif("DERAND_DATA_DIR" not in os.environ, reason="needs Crime in DERAND_DATA_DIR")
def test_the_protocol_meets_the_roc_constraints_on_crime(reproduce):
    """The validation rows are too few to tell a pair that misses them from one that does not."""
    settings = ["dataset=crime", "task=roc_matching", "+experiment=paper", "search.step_size=[0.001,0.01]"]
    results, grid = import_module("reproduce_protocol").run_protocol([*settings, "search.lr=[0.001]"])
    assert (grid["violation"] > 0).tolist() == [True, False]
    (stochastic,) = results.query("method == 'stochastic' and split == 'train'").itertuples()
    assert stochastic.violation <= 0 and stochastic.objective > 0.863  # the paper's


def test_the_brief_tables_average_the_seeds_and_keep_the_solvers_apart(reproduce):
    jobs = list(reproduce.plan(reproduce.parse(["--tables", "5", "--datasets", "adult", "--seeds", "2"])))
    page = import_module("reproduce_page")
    methods = [method for method, _ in page._methods(jobs[0].table)]
    for job, figure in zip(jobs, (0.1, 0.2, 0.3, 0.5), strict=True):
        rows = [(method, split, figure) for method in methods for split in ("train", "test")]
        results = pd.DataFrame(rows, columns=["method", "split", "objective"])
        job.out.mkdir(parents=True)
        results.assign(disparity=0.02, violation=figure, drift=figure).to_csv(job.out / "results.csv")
    paper = pd.read_csv(STUDIES / "reproduce_paper.csv", dtype=str)
    text = "\n".join(page._in_brief(jobs[2:], jobs, paper))
    assert f"| Adult | 0.150 (0.02) | {'0.400 (0.02) | ' * 5}0.150 (0.02) |\n| *paper* | 0.107 (0.34)" in text
    assert "| Histogram, Adult | 0.500 | 0.400 |" in text


def test_a_missing_dataset_is_skipped_with_its_reason(reproduce, runs, monkeypatch, capsys):
    monkeypatch.delenv("DERAND_DATA_DIR", raising=False)
    reproduce.main(["--datasets", "wiki_toxicity"])
    assert capsys.readouterr().out.count("Skipping wiki_toxicity") == 1
    page = (OUT / "results.md").read_text(encoding="utf-8")
    assert page.count("Not run: wiki_toxicity is not downloaded") == 2
    assert page.count("| Best iterate |") == 12  # the paper's rows are there all the same
    assert not runs()


def test_the_plans(reproduce):
    full, quick = (list(reproduce.plan(reproduce.parse(arguments))) for arguments in ([], ["--quick"]))
    assert len({job.out for job in full}) == len(full) == 2 * (2 * 5 * 3) + 5
    assert [job.table.number for job in full if "+experiment=paper" in job.overrides] == [4] * 15 + [5] * 15
    assert [(job.table.number, job.dataset) for job in quick] == [(4, "adult"), (5, "adult"), (6, "abalone")]
    assert "LP solver, not with the paper's" in reproduce.on_the_solver(quick)
    assert "except where" in reproduce.on_the_solver(full)


@pytest.mark.parametrize("arguments", [["--seeds", "0"], ["--tables", "6", "--datasets", "adult"]])
def test_an_empty_selection_is_refused(reproduce, arguments):
    with pytest.raises(SystemExit, match="2"):
        reproduce.parse(arguments)
