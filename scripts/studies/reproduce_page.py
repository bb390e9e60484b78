"""Our figures beside the paper's, as Markdown."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import pandas as pd
from reproduce_plan import Job, Table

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
_SPLITS = ("train", "test")


def page(jobs: Sequence[Job], skipped: dict[str, str]) -> str:
    paper = pd.read_csv(Path(__file__).with_name("reproduce_paper.csv"), dtype=str, keep_default_na=False)
    blocks = [
        "# The paper's tables, reproduced",
        "Our figures are the mean ± the standard deviation over seeds. The paper's are from Tables 4, 5 and "
        "6 of Cotter, Narasimhan and Gupta (2019). `balanced` and `auto` are not in the paper.",
    ]
    finished = [job for job in jobs if job.receipt.exists()]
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
        sizes = sorted({len(load(job.out / "models" / "hashing").module.members) for job in group})
        ours = f"{sizes[0]} to {sizes[-1]}" if len(sizes) > 1 else sizes[0]
        yield f"### {title}"
        yield f"{len(group)} seed{'s' * (len(group) > 1)}. {members}, and ours {ours}."
        yield _beside(table, _results(group), theirs)
        plot = group[0].out / "plots" / f"{table.plot}.png"
        yield f"![{title}, seed {group[0].seed}]({plot.relative_to(group[0].root).as_posix()})"


def _beside(table: Table, results: pd.DataFrame, theirs: pd.DataFrame) -> str:
    header = ["Method", "Train", "Test", "Paper, train", "Paper, test"]
    header += ["FPR error, train / test"] if "fpr_error" in results else []
    rows = []
    for method, name in _methods(table):
        splits = [results[(results["method"] == method) & (results["split"] == split)] for split in _SPLITS]
        rows.append([name, *map(_our_cell, splits), *_paper_cells(theirs, method)])
        if "fpr_error" in results:
            rows[-1].append(" / ".join(f"{split['fpr_error'].mean():.3f}" for split in splits))
    return _markdown(header, rows)


def _drifts(jobs: list[Job]) -> str:
    methods, rows = ("threshold", "hashing", "varbin", "best_iterate", "balanced"), []
    for table, dataset in dict.fromkeys((job.table, job.dataset) for job in jobs):
        for title, group in _by_protocol(
            [job for job in jobs if (job.table, job.dataset) == (table, dataset)]
        ):
            drift = _results(group).groupby(["method", "split"])["drift"].mean()
            cells = [" / ".join(f"{drift[method, split]:.3f}" for split in _SPLITS) for method in methods]
            rows.append([str(table.number), title, *cells])
    return _markdown(["Table", "Dataset", "Vote", "Hashing", "VarBin", "Best iterate", "`balanced`"], rows)


def _by_protocol(jobs: list[Job]) -> Iterator[tuple[str, list[Job]]]:
    for paper_protocol, suffix in ((False, ""), (True, ", by the paper's protocol")):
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
