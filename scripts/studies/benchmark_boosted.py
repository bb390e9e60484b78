"""Boosted trees under a constraint: time and quality beside the peers, on the same rows and columns."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import fairgbm
import lightgbm
import numpy as np
from common import SECONDS, THREADS, TREES, fit_boosted, setup_of, show, timed
from fairlearn import reductions
from oxonfair import DataDict, FairPredictor, group_metrics

import derand_torch as dr
from derand_torch.encoding.schema import one_hot_runs
from derand_torch.fitting.boosted.probabilities import ScorerRecipe

SLACK = 0.02
CASES = [
    ("adult", "equalized_odds"),
    ("adult", "demographic_parity"),
    ("compas", "equalized_odds"),
    ("law_school", "equalized_odds"),
]

Decide = Callable[[Any], Any]  # from rows to each one's probability of a yes


class Peers:
    """Each fits on columns in which a category is one column of codes, as our trees read them."""

    def __init__(self, task: str, categories: list[int], x: Any, y: Any, group: Any, seed: int) -> None:
        self.is_odds = task == "equalized_odds"
        self.categories = categories
        self.rows = x, y, group
        self.seed = seed

    def booster(self) -> lightgbm.LGBMClassifier:
        return lightgbm.LGBMClassifier(**TREES, categorical_column=self.categories)

    def lightgbm(self) -> Decide:
        return self.booster().fit(*self.rows[:2]).predict

    def fairlearn(self) -> Decide:
        """Its bound is on each group against the whole, so half the slack gives the same pairwise gap."""
        x, y, group = self.rows
        moment = reductions.EqualizedOdds if self.is_odds else reductions.DemographicParity
        mitigator = reductions.ExponentiatedGradient(self.booster(), moment(difference_bound=SLACK / 2))
        mitigator.fit(x, y, sensitive_features=group)
        return lambda x: mitigator._pmf_predict(x)[:, 1]

    def fairgbm(self) -> Decide:
        x, y, group = self.rows
        settings = {
            "objective": "constrained_cross_entropy",
            "constraint_type": "FPR,FNR",
            "constraint_fpr_tolerance": SLACK,
            "constraint_fnr_tolerance": SLACK,
            "num_leaves": 15,
            "learning_rate": 0.07,
            "num_threads": THREADS,
            "verbose": -1,
        }
        data = fairgbm.Dataset(x, y, constraint_group=group, categorical_feature=self.categories)
        model = fairgbm.train(settings, data, 200, categorical_feature=self.categories)
        return lambda x: model.predict(x) > 0.5

    def oxonfair(self) -> Decide:
        """With inferred groups, so that it too decides without them. A third of the rows set thresholds."""
        x, y, group = self.rows
        held = np.random.default_rng(self.seed).permutation(len(y)) % 3 == 0
        of_label, of_group = (self.booster().fit(x[~held], target[~held]) for target in (y, group))
        mitigator = FairPredictor(of_label, DataDict(y[held], x[held], group[held]), inferred_groups=of_group)
        metric = group_metrics.equalized_odds_max if self.is_odds else group_metrics.demographic_parity
        mitigator.fit(group_metrics.accuracy, metric, SLACK)
        return lambda x: mitigator.predict(DataDict(np.zeros(len(x)), x, np.zeros(len(x))))


def quality(yes: Any, y: Any, group: Any, is_odds: bool) -> tuple[float, float]:
    """The expected error, and the largest gap."""
    yes = np.asarray(yes, float)
    parts = [y == 0, y == 1] if is_odds else [y >= 0]
    gaps = [yes[part & (group == 0)].mean() - yes[part & (group == 1)].mean() for part in parts]
    return np.abs(yes - y).mean(), np.abs(gaps).max()


def compare(dataset: str, task: str, splits: int) -> None:
    found = defaultdict(list)
    for seed in range(splits):
        setup = setup_of(f"dataset={dataset}", f"task={task}", "model=boosted", f"seed={seed}")
        train, test = setup.dataset.splits["train"], setup.dataset.splits["test"]
        columns = ScorerRecipe(one_hot_runs(setup.dataset.schema)).columns(train.x.shape[1])
        categories = list(range(len(columns.numbers), len(columns)))
        rows = columns(train.x).numpy(), train.labels.y.numpy(), train.labels.attributes["group"].numpy()
        peers = Peers(task, categories, *rows, seed)
        judge = partial(
            quality,
            y=test.labels.y.numpy(),
            group=test.labels.attributes["group"].numpy(),
            is_odds=peers.is_odds,
        )

        # The first call of all also imports.
        seconds, (_, model) = timed(partial(fit_boosted, setup, dr.Auto(seed=seed)), 1 if seed else 2)
        found["derand_torch, boosted, auto"].append((seconds, *judge(model(test.x))))
        contenders = {"Fairlearn over LightGBM": peers.fairlearn, "OxonFair": peers.oxonfair}
        contenders |= {"FairGBM": peers.fairgbm} if peers.is_odds else {}  # it has no demographic parity
        for name, fit in (contenders | {"LightGBM, unconstrained": peers.lightgbm}).items():
            seconds, decide = timed(fit)
            found[name].append((seconds, *judge(decide(columns(test.x).numpy()))))
    means = [(name, *np.mean(values, axis=0).tolist()) for name, values in found.items()]
    header = ["tool", SECONDS, "test error", "test gap", "our time / theirs"]
    show(f"{dataset}, {task}", header, [(*row, means[0][1] / row[1]) for row in means])


def run(splits: int) -> None:
    for case in CASES:
        compare(*case, splits)
