"""What sets a run's model apart from the unconstrained one, and from the previous one."""

from dataclasses import dataclass

import torch
from torch import Tensor

from derand_torch.app.run.outcome import Outcome
from derand_torch.distillation.contributions import contributions
from derand_torch.distillation.distill import plain_scorer
from derand_torch.distillation.one_cut import OneCut, Scorer, Weights
from derand_torch.encoding.schema import GROUP

_EXPLAINED_ROWS = 400
_NOTICEABLE = 0.01  # of all contributions, for a change to count as a correction


@dataclass(frozen=True)
class Leaning:
    """A column's share of all columns' mean absolute contributions."""

    column: str
    before: float
    after: float
    correction: float


@dataclass(frozen=True)
class Crossing:
    rows: int
    positives: int  # of those, by their labels


@dataclass(frozen=True)
class Movers:
    group: str
    rows: int
    upwards: Crossing
    downwards: Crossing


def leanings(outcome: Outcome) -> list[Leaning]:
    """The correction is what the score has beyond the unconstrained one. Empty if there is none."""
    model = outcome.models[outcome.chosen]
    assert isinstance(model, OneCut)
    x = outcome.rows["test"].thinned(_EXPLAINED_ROWS).features(model.scorer.features)
    columns = outcome.dataset.schema.features_by_column

    def parts(scorer: Scorer) -> Tensor:
        return torch.from_numpy(contributions(scorer, x, list(columns.values()))[0])

    before = parts(plain_scorer(outcome.unconstrained.members, outcome.rows["train"].x))
    after = parts(model.scorer)
    scale = 1.0  # a forest's correction is added to the label's trees, but weights have no scale of their own
    if isinstance(model.scorer, Weights):
        scale = (before.sum(1) @ after.sum(1) / before.sum(1).square().sum()).nan_to_num().item()
    sizes = torch.stack([before, after, after - scale * before]).abs().mean(1)
    if sizes[2].sum() <= _NOTICEABLE * sizes[1].sum():
        return []
    shares = (sizes / sizes.sum(1, keepdim=True)).nan_to_num().T.tolist()
    found = [Leaning(column, *own) for column, own in zip(columns, shares, strict=True)]
    return sorted(found, key=lambda each: -each.correction)


def movers(outcome: Outcome) -> list[Movers]:
    """The test rows that the unconstrained model decides otherwise: all of them, and then by group."""
    labels = outcome.rows["test"].labels
    change = outcome.decisions[outcome.chosen] - outcome.decisions["unconstrained"]
    groups = {"All rows": torch.ones(len(labels), dtype=torch.bool)}
    for code, name in enumerate(outcome.dataset.schema.levels.get(GROUP, [])):
        groups[f"{'most likely ' * (labels.group_probabilities is not None)}“{name}”"] = (
            labels.attributes[GROUP] == code
        )

    def crossing(rows: Tensor) -> Crossing:
        return Crossing(int(rows.sum()), int(labels.y[rows].sum()))

    return [
        Movers(name, int(rows.sum()), crossing(rows & (change > 0)), crossing(rows & (change < 0)))
        for name, rows in groups.items()
        if rows.any()
    ]


def flips(outcome: Outcome) -> str:
    """For a retrain, a sentence on the test rows that the previous model decides otherwise."""
    if outcome.previous is None:
        return ""
    test = outcome.rows["test"]
    was = test.decisions(outcome.previous.on(outcome.dataset.schema, test.x))
    weight = torch.ones(len(test)) if test.labels.weight is None else test.labels.weight
    share = weight[was != outcome.decisions[outcome.chosen]].sum() / weight.sum()
    trained = outcome.models[outcome.chosen].origin["flips"]
    return (
        f"It changes the previous model's decision for {trained:.2%} of the training rows and {share:.2%} of "
        f"the test rows, where the cap is {outcome.config['model']['max_flips']:.2%}."
    )
