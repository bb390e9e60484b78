"""Reruns Tables 4, 5 and 6 of Cotter, Narasimhan and Gupta (2019), and writes our figures beside theirs.

Run it again to go on where it stopped. The default solver's runs are in the MLflow experiment `reproduce`.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path

from reproduce_plan import DATASETS, TABLES, Job, on_the_solver, plan

from derand_torch.app import cli
from derand_torch.errors import DerandError


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/reproduce", description=__doc__)
    add = parser.add_argument
    add(
        "--quick",
        action="store_true",
        help="the embedded datasets and one seed, by our LP solver and not the paper's",
    )
    add("--tables", type=int, nargs="+", choices=TABLES, default=list(TABLES))
    add("--datasets", nargs="+", choices=DATASETS, metavar="NAME", help=f"of {', '.join(DATASETS)}")
    add("--seeds", type=int, help="how many (default: 3, and 5 for Table 6)")
    add(
        "--protocol",
        nargs="*",
        choices=DATASETS,
        metavar="NAME",
        help="datasets to run under the paper's protocol too (default: all)",
    )
    add("--out", type=Path, default=Path("outputs/reproduce"), help="default: %(default)s")
    arguments = parser.parse_args(argv)
    if arguments.seeds is not None and arguments.seeds < 1:
        parser.error("--seeds must be at least 1")
    if not any(plan(arguments)):
        parser.error("none of these datasets is in these tables")
    return arguments


@cache
def obstacle(dataset: str) -> str | None:
    """Why a dataset cannot be had here. Asked once, so that offline only one download has to fail."""
    from derand_torch.datasets import named_source
    from derand_torch.encoding.prepare import prepare

    try:
        prepare(named_source(dataset), seed=0)
    except DerandError as error:
        print(f"Skipping {dataset}: {error}")
        return str(error)
    return None


def train(job: Job) -> None:
    job.out.mkdir(parents=True, exist_ok=True)
    (_by_protocol if job.paper_protocol else _by_default)(job)
    job.receipt.write_text(" ".join(["derand train", *job.overrides]) + "\n", encoding="utf-8")


def _by_protocol(job: Job) -> None:
    from reproduce_protocol import run_protocol

    results, grid = run_protocol(job.overrides)
    results.to_csv(job.out / "results.csv", index=False)
    grid.to_csv(job.out / "grid.csv", index=False)


def _by_default(job: Job) -> None:
    out = json.dumps(str(job.out), ensure_ascii=False)  # quoted, or Hydra would split it at a comma
    place = [f"out={out}", "overwrite=true", "tracking.experiment=reproduce"]
    with (job.out / "printed.txt").open("w", encoding="utf-8") as printed, redirect_stdout(printed):
        if code := cli.main(["train", *job.overrides, *place]):
            sys.exit(code)


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse(argv)
    jobs, skipped = list(plan(arguments)), {}
    if note := on_the_solver(jobs):
        print(note)
    for number, job in enumerate(jobs, 1):
        position = f"[{number}/{len(jobs)}] {' '.join(job.overrides)}"
        if job.receipt.exists():
            print(f"{position}: finished before")
        elif reason := obstacle(job.dataset):
            skipped[job.dataset] = reason
        else:
            print(position, flush=True)
            train(job)

    from reproduce_page import page

    path = arguments.out / "results.md"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page(jobs, skipped), encoding="utf-8")
    print(f"Tables: {path}")


if __name__ == "__main__":
    main()
