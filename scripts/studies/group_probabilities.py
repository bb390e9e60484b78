"""The gap between the true groups on new rows, after training on the groups or on probabilities of them.

The probabilities are simulated. They are calibrated, tell any two groups apart with the given AUC, and say
nothing more once the group is known, which is what the slope assumes.
"""

import argparse
import warnings
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import ndtri, softmax

import derand_torch as dr

SLACK = 0.02
MOST_TRAINING_ROWS = 8_000


def proxy(group: np.ndarray, auc: float, random: np.random.Generator) -> np.ndarray:
    sizes = np.bincount(group)
    shift = ndtri(auc)
    evidence = shift * np.eye(len(sizes))[group] + random.normal(size=(len(group), len(sizes)))
    return softmax(shift * evidence + np.log(sizes), axis=1)


def trials(path: Path, arguments: argparse.Namespace) -> Iterator[dict]:
    x = pd.read_parquet(path)
    label = x.pop("label").to_numpy()
    group = pd.factorize(x.pop("group"), sort=True)[0]
    for seed, preset in product(arguments.seeds, arguments.presets):
        random = np.random.default_rng(seed)
        old, new = np.split(random.permutation(len(x)), [min(2 * len(x) // 3, MOST_TRAINING_ROWS)])
        ways = {"sensitive_features": group, "group_probabilities": proxy(group, arguments.auc, random)}
        for way, values in ways.items():
            model = dr.Classifier(
                constraints=f"{preset}({SLACK})", strategy=dr.Distill() if arguments.distill else None
            )
            accepted = model.fit(x.iloc[old], label[old], **{way: values[old]}).predict(x.iloc[new])
            among = label[new] * (preset == "equalized_odds")
            rates = pd.Series(accepted).groupby([among, group[new]]).mean().unstack()
            gap = np.ptp(rates.to_numpy(), axis=1).max()
            error = (accepted != label[new]).mean()
            yield {"preset": preset, "table": path.stem, "given": way, "gap": gap, "error": error}


if __name__ == "__main__":
    presets = ["demographic_parity", "equalized_odds"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, nargs="+", help="Parquet files with a `group` and a 0/1 `label`")
    parser.add_argument("--presets", nargs="+", choices=presets, default=presets)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(10, 15))
    parser.add_argument("--auc", type=float, default=0.85)
    parser.add_argument("--distill", action="store_true")
    arguments = parser.parse_args()
    with warnings.catch_warnings(action="ignore"):
        results = pd.DataFrame(each for path in arguments.tables for each in trials(path, arguments))
    print(results.pivot_table(index=["preset", "table"], columns="given", sort=False).round(3).to_string())
