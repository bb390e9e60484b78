"""The F-score as an objective, equal precision and average odds, on the league's public tables."""

import argparse
import warnings

import numpy as np
import pandas as pd
from league_tables import Split, public
from sklearn.metrics import f1_score, precision_recall_curve

import derand_torch as dr

SLACK = 0.02
GAPS = {"precision": dr.precision(), "average odds": 0.5 * dr.tpr() + 0.5 * dr.fpr()}


def behind_hindsight(split: Split) -> float:
    """How far the test F₁ is below that of the best cut of the same score on the test rows."""
    model = dr.Classifier(objective=dr.fscore()).fit(split.x, split.label)
    precision, recall, _ = precision_recall_curve(split.new_label, model.predict_score(split.new_x))
    best = np.nanmax(2 * precision * recall / (precision + recall))
    return best - f1_score(split.new_label, model.predict(split.new_x))


def training_gap(split: Split, name: str, strategy: dr.Strategy) -> float:
    model = dr.Classifier(constraints=dr.gap(GAPS[name]) <= SLACK, strategy=strategy)
    accepted = model.fit(split.x, split.label, split.group).predict(split.x)
    rows = pd.DataFrame({"accepted": accepted, "label": split.label, "group": split.group})
    if name == "precision":
        totals = rows.assign(right=accepted * split.label).groupby("group").sum()
        return np.ptp((totals.right / totals.accepted).fillna(0).to_numpy())
    return np.ptp(rows.groupby(["group", "label"]).accepted.mean().unstack().mean(axis=1).to_numpy())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--splits", type=int, default=3, help="for the F-score; the gaps take one")
    splits = parser.parse_args().splits
    warnings.simplefilter("ignore")
    figures = {
        table.name: {"F1 behind": np.mean([behind_hindsight(table.split(seed)) for seed in range(splits)])}
        | {
            f"{name}, {strategy.name}": training_gap(table.split(0), name, strategy)
            for name in GAPS
            for strategy in (dr.Auto(), dr.Distill())
        }
        for table in public()
    }
    print(pd.DataFrame(figures).T.round(4).to_string())
