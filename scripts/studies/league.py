"""Equalized odds on many tables: beside peers, without each heuristic in turn, and from seed to seed."""

import argparse
from collections.abc import Sequence
from functools import partial
from typing import Any
from unittest.mock import patch

import league_tables
import numpy as np
import pandas as pd
from common import show
from league_methods import Method, Result, fairlearn, lightgbm, ours, play
from league_tables import Table

import derand_torch as dr
from derand_torch.fitting.boosted import boosting, estimate, heads, probabilities
from derand_torch.solvers.best_response import FIRM

# For each heuristic: where it is, and what stands there without it.
HEURISTICS: dict[str, tuple[Any, str, Any]] = {
    "the whole estimate": (heads, "_MANY_ROWS", 0),
    "out-of-fold scores": (
        probabilities.FoldedScorer,
        "out_of_fold",
        lambda own, cells: own.scorer.factors(cells.x),
    ),
    "stand-ins": (heads, "smoothed", lambda rows, *_: rows),
    "expected labels": (heads, "_copies", lambda *given, copies=heads._copies: copies(*given)[:2]),
    "uncounted small rates": (estimate, "TRUSTED_ROWS", 0),
    "the price on the estimate": (estimate, "_price", lambda compiled, _: FIRM * compiled.goal_size),
    "ranked categories": (boosting, "_ranks", lambda _, levels, *rest: np.arange(levels)),
    "leaves by the table's size": (boosting, "_leaves", lambda *_: 15),
    "the penalty on leaves": (boosting, "_PENALTY", 0.0),
    "the cap on the group's trees": (probabilities, "_MOST_GROUP_ROUNDS", 120),
}


def results(method: Method, tables: Sequence[Table], splits: int) -> pd.DataFrame:
    played = {
        (table.name, seed): play(method, table.split(seed)) for table in tables for seed in range(splits)
    }
    return pd.DataFrame(played.values(), pd.MultiIndex.from_tuples(played))


def standings(methods: dict[str, Method], tables: Sequence[Table], splits: int) -> None:
    for name, method in methods.items():
        means = results(method, tables, splits).groupby(level=0, sort=False).mean()
        means.loc["mean"] = means.mean()
        show(name, ["table", *Result._fields], list(means.itertuples()))


def ablations(tables: Sequence[Table], splits: int) -> None:
    """The change that each removal makes on the same splits, and its standard error over the tables."""
    whole = results(ours(), tables, splits)
    lines = []
    for name, removal in HEURISTICS.items():
        with patch.object(*removal):
            change = (results(ours(), tables, splits) - whole).groupby(level=0).mean()
        lines.append((name, *map("{:+.4f} ± {:.4f}".format, change.mean(), change.sem())))
    show("The change without each heuristic", ["without", *Result._fields], lines)


def flips(tables: Sequence[Table], splits: int) -> None:
    """The share of new rows whose decision changes with the seed, or when 1% of the training rows go."""
    subsampled = {"subsample": 0.8, "subsample_freq": 1}
    contenders = {"ours": ours, "LightGBM, subsampled": lambda **seed: lightgbm(**subsampled, **seed)}
    lines = []
    for name, method in contenders.items():
        shares = []
        for split in (table.split(seed) for table in tables for seed in range(splits)):
            kept = len(split.label) * 99 // 100
            fewer = split._replace(x=split.x[:kept], label=split.label[:kept], group=split.group[:kept])
            first = method(random_state=0)(split).accepted
            others = (method(random_state=1)(split), method(random_state=0)(fewer))
            shares.append([np.mean(first != other.accepted) for other in others])
        lines.append((name, *np.mean(shares, axis=0).tolist()))
    show("Decisions that flip", ["method", "another seed", "1% fewer rows"], lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["standings", "fairlearn", "distill", "ablations", "flips"])
    parser.add_argument("--tables", nargs="+", choices=["public", "named", "made_up"], default=["public"])
    parser.add_argument("--splits", type=int, default=4)
    arguments = parser.parse_args()
    tables = [table for kind in arguments.tables for table in getattr(league_tables, kind)()]
    quick = {"Ours": ours(), "Ours, unconstrained": ours(constrained=False), "LightGBM": lightgbm()}
    studies = {
        "standings": partial(standings, quick),
        "fairlearn": partial(standings, {"Fairlearn": fairlearn}),
        "distill": partial(standings, {"Ours": ours(), "Ours, distilled": ours(strategy=dr.Distill())}),
        "ablations": ablations,
        "flips": flips,
    }
    studies[arguments.study](tables, arguments.splits)
