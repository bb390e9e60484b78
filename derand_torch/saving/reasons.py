"""The user's columns that most pushed each row to its decision.

A distilled model's pushes are its own contributions, which add up to its margin. In any other model,
each column in turn is given three ordinary values of training. Its push is the mean amount by which that
shrinks the margin of the member that decided the row. A value that would widen the margin counts as zero.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import pad

from derand_torch.arguments import Whole
from derand_torch.distillation.contributions import contributions
from derand_torch.distillation.one_cut import OneCut, plain
from derand_torch.encoding.schema import Schema
from derand_torch.errors import DerandError
from derand_torch.kernels.deterministic import Deterministic, Explanation
from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.members import lead, mean_scores, own_scores
from derand_torch.saving.profile import profile_of

BASELINE = "(baseline)"  # the mean margin of the training rows

# Three percentiles and their weights that stand in for a whole distribution (Pearson and Tukey).
_PERCENTILES = (0.05, 0.5, 0.95)
_WEIGHTS = (0.185, 0.63, 0.185)
_CANDIDATES = 200  # training rows that offer their values
_SETTINGS = 12  # training rows in which each value is tried
_BLOCK_NUMBERS = 2**20
_COUNTS = Whole(1, 100)

Margin = Callable[[Tensor, Tensor], Tensor]  # of features, as the rows at the given positions were decided


def reference_of(module: Deterministic, schema: Schema, x: Tensor) -> dict[str, Any]:
    """What the model's `origin` needs of its training rows `x`, for reasons and for audits of drift."""
    ordinary = {} if isinstance(module, OneCut) else {"ordinary": ordinary_values(module, schema, x)}
    return ordinary | {"profile": profile_of(module, schema, x)}


def contribution_table(module: Deterministic, schema: Schema | None, x: Tensor) -> pd.DataFrame:
    """Each raw column's part in a distilled model's margin, and then the baseline."""
    model = plain(module, "A table of contributions")
    columns = schema.features_by_column if schema else {str(place): [place] for place in range(x.shape[1])}
    parts, mean = contributions(model.scorer, x, list(columns.values()))
    return pd.DataFrame(
        np.column_stack([parts, np.full(len(x), mean - model.cut)]), columns=[*columns, BASELINE]
    )


@torch.no_grad()
def ordinary_values(module: Deterministic, schema: Schema, x: Tensor) -> list[list[float]]:
    """Three rows of features.

    In each column they hold the values at `_PERCENTILES` when the rows' values are ordered by their effect on
    the scores. That order serves categories and text as it does numbers.
    """
    sample = x[torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[:_CANDIDATES]]
    settings = sample[:_SETTINGS]
    places = [round(percentile * (len(sample) - 1)) for percentile in _PERCENTILES]
    ordinary = torch.zeros(len(places), x.shape[1])
    for features in schema.features_by_column.values():
        values, held = sample[:, features].unique(dim=0, return_inverse=True)
        tried = settings.repeat(len(values), 1, 1)
        tried[:, :, features] = values[:, None]
        scores = mean_scores(module.members, tried.flatten(0, 1), module.weights)
        effects = scores.unflatten(0, tried.shape[:2]).mean(1)
        effect = effects[:, effects.var(0, correction=0).argmax()]  # on the class that it moves most
        held = held.sort().values  # so that values of equal effect stay in their own order
        ordinary[:, features] = values[held[effect[held].argsort(stable=True)[places]]]
    return ordinary.tolist()


@torch.no_grad()
def reason_columns(
    module: Deterministic, schema: Schema | None, x: Tensor, decided: Explanation, count: int
) -> dict[str, np.ndarray]:
    """`count` columns of names, the strongest push first, and "" once no further column pushed."""
    if count not in _COUNTS:
        raise DerandError(f"The number of reasons is {_COUNTS}, not {count!r}.")
    if isinstance(module, OneCut):
        return _largest_contributions(module, schema, x, count)
    if schema is None or "ordinary" not in module.origin:
        raise DerandError(
            "This model was saved without the columns' ordinary values, which reasons are measured against. "
            "Train it again with `derand train`."
        )
    columns = schema.features_by_column
    ordinary = torch.tensor(module.origin["ordinary"])
    size = max(256, _BLOCK_NUMBERS // max(x.shape[1], module.members.offsets.numel()))
    decisions = decided.decision if decided.decision.ndim == 1 else decided.decision[:, 0]
    pushes = []
    disagreed = []
    for block, decision, member in zip(*(t.split(size) for t in (x, decisions, decided.member)), strict=True):
        agree = _votes(module, block) == decision[:, None]
        disagreed.append((module.weights * ~agree).any(1))
        margin = _margin(module, block, decision, member, agree, ordinary)
        pushes.append(_pushes(margin, block, ordinary, columns))
    reasons = _numbered("reason", np.array([*columns, ""], object)[_strongest(torch.cat(pushes), count)])
    return reasons | {"members_disagreed": torch.cat(disagreed).numpy()}


def _largest_contributions(
    module: OneCut, schema: Schema | None, x: Tensor, count: int
) -> dict[str, np.ndarray]:
    """The reasons' contributions and the `rest`, which includes the baseline, add up to the `margin`."""
    table = contribution_table(module, schema, x).iloc[:, :-1]
    margin = module.margins(x).cpu()
    parts = torch.tensor(table.to_numpy())
    strongest = _strongest(parts.where(margin[:, None] > 0, -parts), count)
    sizes = np.take_along_axis(pad(parts, (0, 1)).numpy(), strongest, axis=1)
    reasons = _numbered("reason", np.array([*table, ""], object)[strongest])
    total = {"rest": margin.numpy() - sizes.sum(1), "margin": margin.numpy()}
    return reasons | _numbered("contribution", sizes) | total


def _strongest(pushes: Tensor, count: int) -> np.ndarray:
    """`[rows, count]` places in `pushes`. One past the last stands for no further push."""
    ranked = pad(pushes, (0, count)).sort(dim=1, descending=True, stable=True)
    return ranked.indices.where(ranked.values > 0, pushes.shape[1])[:, :count].numpy()


def _numbered(name: str, values: np.ndarray) -> dict[str, np.ndarray]:
    return {f"{name}_{place}": column for place, column in enumerate(values.T, 1)}


def _pushes(margin: Margin, x: Tensor, ordinary: Tensor, columns: dict[str, list[int]]) -> Tensor:
    """`[rows, columns]`. Margins are compared in float32, which is blind to a network's rounding."""
    own = margin(x, torch.arange(len(x))).float()
    pushes = torch.zeros(len(x), len(columns))
    for column, features in enumerate(columns.values()):
        values, held = ordinary[:, features].unique(dim=0, return_inverse=True)
        for value, weight in zip(values, held.bincount(torch.tensor(_WEIGHTS)), strict=True):
            if len(rows := (x[:, features] != value).any(1).nonzero()[:, 0]):
                changed = x.index_select(0, rows)
                changed[:, features] = value
                pushes[rows, column] += weight * (own[rows] - margin(changed, rows).float()).clamp(min=0)
    return pushes


def _margin(
    module: Deterministic, x: Tensor, decision: Tensor, member: Tensor, agree: Tensor, ordinary: Tensor
) -> Margin:
    """How firmly whoever decided the rows `x` would stand by its decisions, given other features.

    Where no single `member` decided, it was those that `agree` with the vote, or in regression all.
    """
    members = module.members
    kind = members.output.kind
    majority = module.weights * (agree | (kind == "regression"))
    by_vote = bool((member < 0).any())

    def scores(features: Tensor, rows: Tensor) -> Tensor:
        if by_vote:
            return mean_scores(members, features, majority[rows])
        return own_scores(members, features, member[rows])

    if kind == "multiclass":
        return lambda features, rows: lead(scores(features, rows), decision[rows])
    if kind == "binary":
        upwards = decision > 0
    else:  # a value is pushed away from that of the middling row
        rows = torch.arange(len(x))
        upwards = scores(x, rows)[:, 0] >= scores(ordinary[1].repeat(len(x), 1), rows)[:, 0]
    sign = torch.where(upwards, 1, -1)
    return lambda features, rows: scores(features, rows)[:, 0] * sign[rows]


def _votes(module: Deterministic, x: Tensor) -> Tensor:
    """`[rows, members]`: each member's decision, by the first head if there are several."""
    votes = module.members.votes(Inputs((x,)))
    return votes if votes.ndim == 2 else votes[..., 0]
