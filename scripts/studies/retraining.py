"""Five retrains in a row on a growing table of the league, under equalized odds and a cap on flips."""

import argparse
import tempfile
import warnings
from pathlib import Path

import league_tables
import numpy as np
import pandas as pd
from common import show
from league_methods import SLACK, Answers, Result, costs, play
from league_tables import Split

import derand_torch as dr

MAX_FLIPS = 0.01
RETRAINS = 5
ROWS = 12_000  # of the last fit. The first has a sixth of them
STRATEGIES = {"distill": dr.Distill(), "auto": dr.Auto()}


def fitted(split: Split, rows: int, strategy: dr.Strategy, previous: dr.Classifier | None) -> dr.Classifier:
    problem = [dr.equalized_odds(SLACK)], dr.cost(**costs(split.label))
    model = dr.Classifier(None, *problem, strategy=strategy, previous=previous, max_flips=MAX_FLIPS)
    return model.fit(split.x[:rows], split.label[:rows], split.group[:rows])


def judged(model: dr.Classifier, split: Split) -> Result:
    return play(lambda _: Answers(model.predict(split.new_x)), split)


def saved_bytes(model: dr.Classifier) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        dr.save(model, folder := Path(scratch, "model"))
        return sum(file.stat().st_size for file in folder.iterdir())


def chain(split: Split, strategy: dr.Strategy) -> dict[str, float]:
    first_rows, *later = np.linspace(0, len(split.label), RETRAINS + 2, dtype=int)[1:]
    model = first = fitted(split, first_rows, strategy, None)
    flips, gaps = [], []
    for rows in later:
        old, model = model, fitted(split, rows, strategy, model)
        flips.append(np.mean(old.predict(split.new_x) != model.predict(split.new_x)))
        trained = Split(*split[:3], split.x[:rows], split.label[:rows], split.group[:rows])
        gaps.append(judged(model, trained).gap)
    fresh = fitted(split, later[-1], strategy, None)
    results = {"first": judged(first, split), "last": judged(model, split), "fresh": judged(fresh, split)}
    return {
        "most flips": max(flips),
        "largest training gap": max(gaps),
        **{f"loss, {name}": result.loss for name, result in results.items()},
        **{f"gap, {name}": result.gap for name, result in results.items()},
        "size": saved_bytes(model) / saved_bytes(fresh),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=["adult_sex", "adult_race", "oulad"])
    parser.add_argument("--strategy", choices=STRATEGIES, default="distill")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", dr.DerandWarning)
    chosen = (table for table in league_tables.public() if table.name in arguments.tables)
    splits = {table.name: table._replace(training_rows=ROWS).split(arguments.seed) for table in chosen}
    strategy = STRATEGIES[arguments.strategy]
    found = pd.DataFrame({name: chain(split, strategy) for name, split in splits.items()}).T
    show(f"Retraining with {arguments.strategy}", ["table", *found], list(found.itertuples()))
