"""Programs written against release 0.1.0. What they gave then is stored in release-0.1.0/."""

import lightning as L
import numpy as np
import pandas as pd
import torch
from fairlearn import reductions
from fairlearn.postprocessing import ThresholdOptimizer
from sklearn.linear_model import LogisticRegression
from torch.utils.data import DataLoader, TensorDataset

import derand_torch as dr

# Made by arithmetic, so that no library's random numbers can change them.
ROW = np.arange(900)
SEX = np.where(ROW % 3 == 0, "Female", "Male")
X = np.c_[(ROW * 7 % 31) / 15 - 1 + (SEX == "Male"), (ROW * 11 % 29) / 14 - 1, (ROW * 5 % 37) / 37]
Y = (X[:, 0] + X[:, 1] + (ROW * 13 % 17) / 8 > 1.5).astype(int)
FRAME = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "town": np.array(["Lyon", "Oslo", None])[ROW % 7 % 3]})


class Scorer(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(3, 6), torch.nn.Tanh(), torch.nn.Linear(6, 1))
        self.problem = dr.Problem(dr.demographic_parity(0.05))

    def training_step(self, batch, _):
        x, y, group = batch
        return self.problem(self.net(x), y, group)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.05)


def loader():
    return DataLoader(
        TensorDataset(torch.tensor(X).float(), torch.tensor(Y), torch.tensor(SEX == "Male")), 300
    )


def _score(rows):
    return rows[:, 0] + rows[:, 1]


def _chance(rows, sensitive_features=None):
    return (0.5 + np.asarray(rows)[:, 1].astype(float) * 0.7).clip(0, 1)


def _three_probabilities(rows):
    return np.c_[np.full(len(rows), 0.2), 0.8 * rows[:, 2], 0.8 - 0.8 * rows[:, 2]]


def _thirds(rows):
    return np.full((len(rows), 3), 1 / 3)


def wrapped_decisions():
    """The decisions of seeded from_* models, by name."""
    odds = dr.Problem(dr.equalized_odds(0.03))
    optimizer = ThresholdOptimizer(estimator=LogisticRegression(), constraints="equalized_odds")
    optimizer.fit(X, Y, sensitive_features=SEX)
    reduction = reductions.ExponentiatedGradient(LogisticRegression(), reductions.DemographicParity())
    reduction.fit(X, Y, sensitive_features=SEX)
    strategies = {
        "hashing": dr.Hashing(seed=3),
        "clusters": dr.Hashing(seed=4, clusters=32),
        "varbin": dr.VarBin(seed=5),
        "lsh": dr.LSH(seed=6),
        "threshold": dr.Threshold(),
    }
    found = {}
    for name, strategy in strategies.items():
        found[f"binary {name}"] = dr.from_probabilities(_chance, strategy, X).predict(X)
        found[f"frame {name}"] = dr.from_probabilities(_chance, strategy, FRAME).predict(FRAME, SEX)
        found[f"classes {name}"] = dr.from_probabilities(_three_probabilities, strategy, X).predict(X)
        found[f"thirds {name}"] = dr.from_probabilities(_thirds, strategy, X).predict(X)
        found[f"optimizer {name}"] = dr.from_fairlearn(optimizer, strategy, X=X).predict(X, SEX)
        found[f"reduction {name}"] = dr.from_fairlearn(reduction, strategy, X=X).predict(X)
    found["key"] = dr.from_probabilities(_chance).predict(X, key=[f"c{row // 2}" for row in ROW])
    strategies |= {"default": None, "hashes": dr.Hashing(seed=1, seeds=20), "bins": dr.VarBin(seeds=9)}
    for name, strategy in strategies.items():
        for by_group in (False, True):
            chosen = {"strategy": strategy} if strategy else {}
            model = dr.from_scorer(_score, X, Y, SEX, problem=odds, by_group=by_group, **chosen)
            found[f"scorer {name} {by_group}"] = model.predict(X, SEX)
            if name in ("default", "hashes"):
                found[f"scorer {name} {by_group} key"] = model.predict(X, SEX, key=ROW // 2)
    return {name: "".join(map(str, decisions)) for name, decisions in found.items()}
