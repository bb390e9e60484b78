"""`derand compare`: tracked runs as a table of means over seeds, and a plot."""

import argparse
import re
from pathlib import Path

from derand_torch.app.tracking.store import require_store
from derand_torch.errors import DerandError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--sweep", metavar="NAME", help="default: the latest, or all runs if there is none")
    which.add_argument("--all", action="store_true", help="all finished runs, in a sweep or not")
    parser.add_argument("--experiment", metavar="NAME", help="only this MLflow experiment")
    parser.add_argument(
        "--where",
        metavar="KEY=VALUE",
        action="append",
        default=[],
        help="only runs with this setting, such as dataset=adult; may be repeated",
    )
    parser.add_argument("--split", choices=("train", "val", "test"), default="test", help="default: test")
    parser.add_argument("--csv", metavar="FILE", type=Path, help="also write the table to this file")
    parser.add_argument(
        "--out",
        metavar="DIR",
        type=Path,
        default=Path("outputs/compare"),
        help="for plots; default: %(default)s",
    )


def run(arguments: argparse.Namespace) -> None:
    if wrong := [each for each in arguments.where if "=" not in each]:
        raise DerandError(f"--where takes KEY=VALUE, such as dataset=adult, not {wrong[0]!r}.")
    require_store()
    from derand_torch.app.tracking import comparison
    from derand_torch.tables.writing import write_table

    store = comparison.Store(arguments.experiment)
    sweep = None if arguments.all else arguments.sweep or store.latest_sweep()
    runs = comparison.matching(store.finished(sweep), dict(each.split("=", 1) for each in arguments.where))
    groups = comparison.Groups(runs, arguments.split)
    print(groups.tables(sweep), end="\n\n")
    arguments.out.mkdir(parents=True, exist_ok=True)
    for (dataset, task, objective), summary in groups.by_problem():
        name = re.sub(r"\W+", "_", f"{dataset} {task} {objective.rpartition(' (')[0]}")[:120]
        path = arguments.out / f"{name}.png"
        path.write_bytes(groups.plot(summary))
        print(f"Plot: {path}")
    if arguments.csv:
        write_table([groups.summary], arguments.csv)
        print(f"Table: {arguments.csv}")
