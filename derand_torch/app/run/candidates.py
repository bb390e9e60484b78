"""Where a run's candidate members come from: a network's snapshots, boosted trees, or a column of scores."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from derand_torch.app.run.cache import cached
from derand_torch.app.run.setup import Setup
from derand_torch.app.settings.config import has_own
from derand_torch.distillation import plain_trees
from derand_torch.encoding.features import Scalar
from derand_torch.encoding.schema import one_hot_runs
from derand_torch.errors import DerandError, DerandWarning, nearest
from derand_torch.fitting import pipeline
from derand_torch.fitting.boosted.heads import score_rows, search_heads
from derand_torch.fitting.boosted.probabilities import Cells, FoldedScorer, ScorerRecipe
from derand_torch.fitting.boosted.trees import PlainForest
from derand_torch.fitting.history import history_point
from derand_torch.fitting.sampling import MAX_BYTES, MAX_ROWS, gather
from derand_torch.fitting.thresholds import Found, thresholds_on_feature
from derand_torch.kernels.heads import ScoreColumn
from derand_torch.progress import stage
from derand_torch.rates.problem import Problem, to_json
from derand_torch.solvers.column_generation import rounds
from derand_torch.solvers.ensemble import Ensemble, Pool
from derand_torch.solvers.rows import Rows
from derand_torch.strategies.base import FitData

_STEPS_PER_ROUND = 5
_PROXY_STEPS = 2000
_REFERENCE_STEPS = 60
_ALL_ROWS = 2**62  # a search passes over the rows only a few times, so only memory limits them

Points = list[dict[str, float]]  # as Lagrangian.history


@dataclass(frozen=True)
class Candidates:
    """All that a training gives, for whichever slack.

    A network's `snapshots` were taken at the task's own slack. Other models `search` anew for each.
    """

    data: FitData
    search: Callable[[FitData], Found]
    snapshots: Points | None = None

    def weighed_for(self, setup: Setup) -> tuple[Ensemble, Found]:
        """The stochastic model at the slack of `setup`."""
        rows = self.data.counted_rows or self.data.rows
        compiled = pipeline.prepare(setup.compiled.problem, setup.compiled.output.width, rows).compiled
        found = self.search(replace(self.data, compiled=compiled))
        return pipeline.weigh(found.pool, found.data, setup.task.confidence, widen=found.widen), found

    def history(self, found: Found) -> Points:
        if self.snapshots is not None:
            return self.snapshots
        compiled = found.data.require_compiled("A search")
        members = zip(found.pool.terms, found.multipliers, strict=True)
        return [history_point(step, compiled, *member) for step, member in enumerate(members, 1)]


def candidates_for(setup: Setup) -> Candidates:
    if setup.is_network:
        return _of_network(setup)
    return _of_trees(setup) if setup.config["model"]["name"] == "boosted" else _of_thresholds(setup)


def reference_pool(setup: Setup) -> Pool:
    """The same network, trained with the same objective and no constraints."""
    problem = setup.task.unconstrained(setup.dataset)
    last_only = {"solver": "lp", "every": 2**31}
    with warnings.catch_warnings(action="ignore", category=DerandWarning):
        pool, _ = _trained(setup, problem, last_only, _REFERENCE_STEPS, "Reference")
    return pool


def _of_network(setup: Setup) -> Candidates:
    compiled = setup.compiled
    solver = dict(setup.config["solver"])
    if solver["name"] == "lp" and not len(compiled.goal):  # a custom objective that is a class mean
        solver = {"name": "frank_wolfe"}
    name = solver.pop("name")
    smoothing = bool(setup.task.smoothing)
    steps = _PROXY_STEPS if "proxy" in name else _STEPS_PER_ROUND * rounds(compiled)
    settings = solver | {"solver": name, "smoothing": smoothing}
    pool, history = _trained(setup, compiled.problem, settings, steps, "Training")
    data = _data(setup, MAX_ROWS, smoothing)
    data = replace(data, rows=data.rows.scored(pool.members))
    no_multipliers = torch.zeros(0)
    return Candidates(data, lambda data: Found(pool, data, no_multipliers), history)


def _trained(
    setup: Setup, problem: Problem, solver: dict[str, Any], steps: int, title: str
) -> tuple[Pool, Points]:
    def train(checkpoint: Path) -> dict[str, Any]:
        with stage("Loading Lightning"):  # it takes longer than all the rest of a cached run
            from derand_torch.app.run import trainer

        # The run weighs the pool again, and warns then. Only a user's own module may raise other doubts.
        with warnings.catch_warnings(action=None if has_own(setup.config, "model") else "ignore"):
            lagrangian = trainer.train(setup, problem, solver, steps, title, checkpoint)
        assert lagrangian.ensemble is not None
        ensemble = lagrangian.ensemble.to_cpu()
        assert ensemble.pool is not None
        weights = ensemble.pool_weights() if solver["solver"] == "frank_wolfe" else None  # its steps fix them
        return {"pool": vars(replace(ensemble.pool, weights=weights)), "history": lagrangian.history}

    found = cached(setup, [to_json(problem), solver], train)
    return Pool(**found["pool"]), found["history"]


def _of_trees(setup: Setup) -> Candidates:
    config = setup.config
    if setup.compiled.output.kind == "regression":
        raise DerandError("model=boosted is for classes. For a quantity, use model=linear or model=mlp.")
    label = None if config["model"]["score"] is None else _score_column(setup)
    recipe = ScorerRecipe(one_hot_runs(setup.dataset.schema), label)
    data = _data(setup, _ALL_ROWS)
    if data.rows.is_sample:
        message = (
            f"The training rows' features exceed {MAX_BYTES / 2**30:g} GB, so the trees and heads "
            f"are fitted on a weighted sample of {len(data.rows):,} rows. The figures count every row."
        )
        warnings.warn(message, DerandWarning, stacklevel=1)

    @stage("Fitting the trees")
    def boost(_: Path) -> dict[str, Any]:
        cells = Cells(data.require_compiled("Boosting"), data.rows)
        return _packed(recipe.fit(cells))

    trees = _unpacked(cached(setup, config["task"] | {"slack": None}, boost))
    scored = score_rows(data, recipe, model=trees)
    return Candidates(data, partial(search_heads, scored, smoothing=setup.task.smoothing is not False))


def _packed(trees: FoldedScorer) -> dict[str, Any]:
    """Distilling needs the label's trees as they were before compiling, which the kernel does not save."""
    plain = trees.scorer.forest.plain
    outputs = [plain_trees.packed(each) for each in plain.outputs[:2]]
    return {"trees": vars(trees), "plain": [outputs, plain.columns, torch.from_numpy(plain.steps)]}


def _unpacked(stored: dict[str, Any]) -> FoldedScorer:
    trees = FoldedScorer(**stored["trees"])
    outputs, columns, steps = stored["plain"]
    trees.scorer.forest.plain = PlainForest(list(map(plain_trees.unpacked, outputs)), columns, steps.numpy())
    return trees


def _of_thresholds(setup: Setup) -> Candidates:
    groups = setup.dataset.schema.group_features if setup.config["model"]["by_group"] else []
    search = partial(thresholds_on_feature, feature=_score_feature(setup), group_features=groups)
    return Candidates(_data(setup, _ALL_ROWS), search)


def _data(setup: Setup, most_rows: int, smoothing: bool = False) -> FitData:
    problem, output = setup.compiled.problem, setup.compiled.output

    def rows(split: str) -> Rows:
        return gather(setup.rows[split], most_rows, output.kind != "regression", problem.min_group)

    validation = cache(partial(rows, "val")) if "val" in setup.rows else None
    return pipeline.prepare(problem, output.width, rows("train"), validation, smoothing=smoothing)


def _score_column(setup: Setup) -> ScoreColumn:
    schema = setup.dataset.schema
    place = _score_feature(setup)
    feature = next(each for each in schema.features if each.column == schema.feature_names[place])
    assert isinstance(feature, Scalar)
    if schema.kind != "binary":
        raise DerandError(
            "model.score is the probability of a positive, so it needs two classes. Set dataset.positive."
        )
    if feature.flagged:
        raise DerandError(f"model.score={feature.column} has missing values. Give every row a probability.")
    if feature.low < 0 or feature.high > 1:
        raise DerandError(
            f"model.score={feature.column} runs from {feature.low:g} to {feature.high:g}, but must be "
            "the probability of a positive, from 0 to 1. Convert it, or leave model.score out."
        )
    return ScoreColumn(place, feature.mean, feature.scale)


def _score_feature(setup: Setup) -> int:
    """The place among the features of the column that `model.score` names."""
    schema = setup.dataset.schema
    model = setup.config["model"]
    numbers = [
        name for name, kind in schema.input_types.items() if kind == "number" and name in schema.feature_names
    ]
    for name in numbers:
        if name.casefold() == str(model["score"]).casefold():
            return schema.feature_names.index(name)
    raise DerandError(
        f"model={model['name']} needs model.score=COLUMN, a feature of numbers, not {model['score']!r}. "
        f"{nearest(model['score'], numbers)}"
    )
