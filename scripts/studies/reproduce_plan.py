"""Which runs make up Tables 4, 5 and 6 of Cotter, Narasimhan and Gupta (2019)."""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path


@dataclass(frozen=True)
class Table:
    number: int
    title: str
    task: str
    datasets: tuple[str, ...]
    seeds: int
    vote: str  # the paper's name for `threshold`
    plot: str


_WITH_GROUPS = ("crime", "compas", "law_school", "adult", "wiki_toxicity")
TABLES = {
    4: Table(4, "ROC matching", "roc_matching", _WITH_GROUPS, 3, "Majority", "roc"),
    5: Table(5, "Histogram matching", "histogram_matching", _WITH_GROUPS, 3, "Average", "histogram"),
    6: Table(6, "Multiclass G-mean", "gmean", ("abalone",), 5, "Threshold", "classes"),
}
DATASETS = (*_WITH_GROUPS, "abalone")
EMBEDDED = ("adult", "abalone")


@dataclass(frozen=True)
class Job:
    table: Table
    dataset: str
    seed: int
    paper_protocol: bool
    root: Path

    @property
    def out(self) -> Path:
        protocol = "-paper" if self.paper_protocol else ""
        return self.root / "runs" / f"{self.dataset}-{self.table.task}{protocol}-seed{self.seed}"

    @property
    def overrides(self) -> list[str]:
        choices = [f"dataset={self.dataset}", f"task={self.table.task}", f"seed={self.seed}"]
        # The paper measures one blind draw, which its protocol does already.
        return [*choices, "+experiment=paper" if self.paper_protocol else "strategy.strict=false"]

    @property
    def receipt(self) -> Path:
        """Written last, so a run that was killed while MLflow recorded it is done again."""
        return self.out / "finished.txt"


def plan(arguments: argparse.Namespace) -> Iterator[Job]:
    """The default settings first, since the paper's protocol takes much longer."""
    quick, tables = arguments.quick, [TABLES[number] for number in sorted(set(arguments.tables))]
    wanted = arguments.datasets or (EMBEDDED if quick else DATASETS)
    pairs = [(table, name) for table in tables for name in table.datasets if name in wanted]
    jobs = [
        Job(table, name, seed, False, arguments.out)
        for table, name in pairs
        for seed in range(arguments.seeds or (1 if quick else table.seeds))
    ]
    yield from jobs
    with_protocol = (() if quick else DATASETS) if arguments.protocol is None else arguments.protocol
    # For the G-mean, the default is the paper's protocol.
    yield from (
        replace(job, paper_protocol=True)
        for job in jobs
        if job.dataset in with_protocol and job.table.task != "gmean"
    )


def on_the_solver(jobs: Sequence[Job]) -> str:
    """Figures from our default solver must not pass for a rerun of the paper's."""
    if all(job.table.task == "gmean" for job in jobs):
        return ""
    ours = "Tables 4 and 5 are trained with our default LP solver, not with the paper's proxy-Lagrangian"
    if any(job.paper_protocol for job in jobs):
        return f"{ours}, except where they say that they follow the paper's protocol."
    return (
        f"{ours}. To run the paper's protocol too, add --protocol with a dataset, such as --protocol adult."
    )
