"""Our figures beside the paper's, as Markdown."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import pandas as pd
from reproduce_plan import Job, Table, on_the_solver

from derand_torch.saving.save_load import load

_NAMES = {
    "crime": "Crime",
    "compas": "COMPAS",
    "law_school": "Law School",
    "adult": "Adult",
    "wiki_toxicity": "Wiki Toxicity",
    "business": "Business",
    "abalone": "Abalone",
}
_LEGENDS = {
    4: "Mean TPR, higher is better, and in brackets the largest TPR gap. The FPR error is the most by which "
    "a head misses its false-positive rate; the paper does not give it.",
    5: "Squared error, lower is better, and in brackets the largest gap between the shares of a bin.",
    6: "G-mean of the classes' accuracies, higher is better. Frank-Wolfe is both our default and the paper's "
    "protocol.",
}
_TRACKERS = {
    "threshold": "Vote",
    "hashing": "Hashing",
    "varbin": "VarBin",
    "best_iterate": "Best iterate",
    "balanced": "`balanced`",
}
_SPLITS = ("train", "test")


def page(jobs: Sequence[Job], skipped: dict[str, str]) -> str:
    paper = pd.read_csv(Path(__file__).with_name("reproduce_paper.csv"), dtype=str, keep_default_na=False)
    blocks = [
        "# The paper's tables, reproduced",
        "Our figures are the mean ± the standard deviation over seeds. The paper's are from Tables 4, 5 and "
        "6 of Cotter, Narasimhan and Gupta (2019). `balanced` and `auto` are not in the paper.",
        *filter(None, [on_the_solver(jobs)]),
    ]
    finished = [job for job in jobs if job.receipt.exists()]
    if by_protocol := [job for job in finished if job.paper_protocol]:
        blocks += _in_brief(by_protocol, finished, paper)
    for table in dict.fromkeys(job.table for job in jobs):
        blocks += [f"## Table {table.number}: {table.title}", _LEGENDS[table.number]]
        for dataset, theirs in paper[paper["table"] == str(table.number)].groupby("dataset", sort=False):
            own = [job for job in finished if (job.table, job.dataset) == (table, dataset)]
            blocks += _dataset(table, dataset, own, theirs.set_index("method"), skipped.get(dataset))
    if finished:
        blocks += [
            "## Does a deterministic model track the ensemble?",
            "Drift is the largest difference from the stochastic model in the objective or a constrained "
            "rate. Each cell is the mean over seeds on the training rows, then on the test rows.",
            _drifts(finished),
        ]
    return "\n\n".join(blocks) + "\n"


def _in_brief(by_protocol: list[Job], finished: list[Job], paper: pd.DataFrame) -> Iterator[str]:
    """The tables of docs/results.md."""
    yield "## In brief"
    yield "The paper's protocol, as means over seeds: on the test rows, and last on the training rows."
    training = []
    for table in dict.fromkeys(job.table for job in by_protocol):
        methods = dict(_methods(table)[:6])
        rows = []
        for dataset in dict.fromkeys(job.dataset for job in by_protocol if job.table == table):
            own = [job for job in finished if (job.table, job.dataset) == (table, dataset)]
            protocol = _results([job for job in own if job.paper_protocol])
            default = _results([job for job in own if not job.paper_protocol])
            theirs = paper[(paper["table"] == str(table.number)) & (paper["dataset"] == dataset)]
            ours = [_mean_cell(default, "unconstrained")]
            ours += [_mean_cell(protocol, method) for method in list(methods)[1:]]
            rows.append([_NAMES[dataset], *ours, _mean_cell(default, "stochastic")])
            rows.append(
                ["*paper*", *(_paper_cells(theirs.set_index("method"), key)[1] for key in methods), ""]
            )
            training.append([f"{table.title.split()[0]}, {_NAMES[dataset]}", *_training_cells(protocol)])
        yield f"### {table.title}"
        yield _markdown(["Dataset", *methods.values(), "Stochastic, `lp`"], rows)
    yield "### Violation and drift"
    yield _markdown(["Task", "Worst violation", *_TRACKERS.values()], training)


def _mean_cell(results: pd.DataFrame, method: str) -> str:
    seeds = results[(results["method"] == method) & (results["split"] == "test")]
    return f"{seeds['objective'].mean():.3f} ({seeds['disparity'].mean():.2f})"


def _training_cells(results: pd.DataFrame) -> list[str]:
    by_method = results[results["split"] == "train"].groupby("method")
    violation = max(0.0, by_method["violation"].max()["stochastic"])
    return [f"{value:.3f}" for value in (violation, *by_method["drift"].mean()[list(_TRACKERS)])]


def _dataset(
    table: Table, dataset: str, jobs: list[Job], theirs: pd.DataFrame, obstacle: str | None
) -> Iterator[str]:
    members = f"The paper's ensemble has {theirs['members'].iloc[0]} members"
    if not jobs:
        reason = "the data is not public." if dataset == "business" else obstacle or "it was not selected."
        yield from (f"### {_NAMES[dataset]}", f"Not run: {reason} {members}.")
        rows = ([name, *_paper_cells(theirs, key)] for key, name in _methods(table) if key in theirs.index)
        yield _markdown(["Method", "Paper, train", "Paper, test"], rows)
    for title, group in _by_protocol(jobs):
        sizes = sorted(set(map(_members, group)))
        ours = f"{sizes[0]} to {sizes[-1]}" if len(sizes) > 1 else sizes[0]
        yield f"### {title}"
        yield f"{len(group)} seed{'s' * (len(group) > 1)}. {members}, and ours {ours}."
        yield _beside(table, _results(group), theirs)
        if group[0].paper_protocol:
            yield f"Step sizes of the model and the multipliers: {'; '.join(map(_step_sizes, group))}."
        else:
            plot = group[0].out / "plots" / f"{table.plot}.png"
            yield f"![{title}, seed {group[0].seed}]({plot.relative_to(group[0].root).as_posix()})"


def _members(job: Job) -> int:
    if job.paper_protocol:
        return _results([job])["members"].iloc[0]
    return len(load(job.out / "models" / "hashing").module.members)


def _step_sizes(job: Job) -> str:
    grid = pd.read_csv(job.out / "grid.csv")
    (chosen,) = grid[grid["chosen"]].itertuples()
    met = (grid["violation"] <= 0).sum()
    return f"{chosen.lr:g} and {chosen.step_size:g} ({met} of {len(grid)} pairs met the constraints)"


def _beside(table: Table, results: pd.DataFrame, theirs: pd.DataFrame) -> str:
    header = ["Method", "Train", "Test", "Paper, train", "Paper, test"]
    header += ["FPR error, train / test"] if "fpr_error" in results else []
    rows = []
    for method, name in _methods(table):
        if method not in set(results["method"]):  # the protocol shares the default runs' unconstrained model
            continue
        splits = [results[(results["method"] == method) & (results["split"] == split)] for split in _SPLITS]
        rows.append([name, *map(_our_cell, splits), *_paper_cells(theirs, method)])
        if "fpr_error" in results:
            rows[-1].append(" / ".join(f"{split['fpr_error'].mean():.3f}" for split in splits))
    return _markdown(header, rows)


def _drifts(jobs: list[Job]) -> str:
    rows = []
    for table, dataset in dict.fromkeys((job.table, job.dataset) for job in jobs):
        for title, group in _by_protocol(
            [job for job in jobs if (job.table, job.dataset) == (table, dataset)]
        ):
            drift = _results(group).groupby(["method", "split"])["drift"].mean()
            cells = [" / ".join(f"{drift[method, split]:.3f}" for split in _SPLITS) for method in _TRACKERS]
            rows.append([str(table.number), title, *cells])
    return _markdown(["Table", "Dataset", *_TRACKERS.values()], rows)


def _by_protocol(jobs: list[Job]) -> Iterator[tuple[str, list[Job]]]:
    for paper_protocol, suffix in ((False, ", by our default solver"), (True, ", by the paper's protocol")):
        if group := [job for job in jobs if job.paper_protocol == paper_protocol]:
            yield _NAMES[group[0].dataset] + suffix, group


def _methods(table: Table) -> list[tuple[str, str]]:
    return [
        ("unconstrained", "Unconstrained"),
        ("stochastic", "Stochastic"),
        ("threshold", table.vote),
        ("hashing", "Hashing"),
        ("varbin", "VarBin"),
        ("best_iterate", "Best iterate"),
        ("balanced", "`balanced`"),
        ("auto", "`auto`"),
    ]


def _results(jobs: list[Job]) -> pd.DataFrame:
    return pd.concat(pd.read_csv(job.out / "results.csv") for job in jobs)


def _our_cell(seeds: pd.DataFrame) -> str:
    objective, disparity = (
        f"{values.mean():.3f}" + (f" ± {values.std():.3f}" if len(values) > 1 else "")
        for values in (seeds["objective"], seeds["disparity"])
    )
    return objective if seeds["disparity"].isna().all() else f"{objective} ({disparity})"


def _paper_cells(theirs: pd.DataFrame, method: str) -> list[str]:
    if method not in theirs.index:
        return ["", ""]
    pairs = (theirs.loc[method, [f"{split}_objective", f"{split}_disparity"]] for split in _SPLITS)
    return [f"{objective} ({disparity})" if disparity else objective for objective, disparity in pairs]


def _markdown(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])
