"""Trains the constrained pool and the unconstrained reference, through Lightning and the two callbacks."""

import math
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import nn

from derand_torch.app.checkpoints import checkpointing
from derand_torch.app.console import ProgressBar
from derand_torch.app.setup import Setup
from derand_torch.errors import DerandError, DerandWarning, nearest
from derand_torch.kernels.members import Members
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.problem import Problem
from derand_torch.solvers.column_generation import rounds
from derand_torch.solvers.ensemble import Ensemble, Pool
from derand_torch.solvers.mixing import best_mixture
from derand_torch.solvers.rows import count_members
from derand_torch.solvers.thresholds import search_thresholds
from derand_torch.training.lagrangian import Lagrangian
from derand_torch.training.loader import TensorBatches
from derand_torch.training.modules import MLP, Linear

_MODULES = {"linear": Linear, "mlp": MLP}
_FULL_BATCH_ROWS = 50_000
_BATCH_SIZE = 1024
_STEPS_PER_ROUND = 5
_PROXY_STEPS = 2000
_MINIBATCH_FACTOR = 6


@dataclass
class Trained:
    """All that training leaves. Strategies, confidence and the frontier start from here."""

    pool: Pool
    weights: torch.Tensor  # of the pool's members
    history: list[dict[str, float]]

    @property
    def ensemble(self) -> Ensemble:
        return Ensemble.of(self.pool, self.weights)

    def to_tree(self) -> dict[str, Any]:
        return vars(self) | {"pool": dict(vars(self.pool))}

    @staticmethod
    def from_tree(tree: dict[str, Any]) -> "Trained":
        return Trained(Pool(**tree["pool"]), tree["weights"], tree["history"])


def train(setup: Setup, checkpoint: Path) -> Trained:
    config = setup.config
    compiled = setup.compiled
    if config["model"]["name"] == "thresholds":
        return _mix_thresholds(setup, compiled)
    solver = dict(config["solver"])
    if solver["name"] == "lp" and not len(compiled.goal):  # a custom task whose objective is a class mean
        solver = {"name": "frank_wolfe"}
    steps = _PROXY_STEPS if solver["name"] == "proxy" else _STEPS_PER_ROUND * rounds(compiled)
    lagrangian = Lagrangian(solver.pop("name"), **solver)
    ensemble = _fit(setup, compiled.problem, lagrangian, steps, checkpoint, "Training")
    assert ensemble.pool is not None and ensemble.chosen is not None
    pool = Pool(ensemble.pool.members.cpu(), ensemble.pool.terms, ensemble.pool.trained)
    weights = ensemble.weights.new_zeros(len(pool.terms)).index_copy(0, ensemble.chosen, ensemble.weights)
    return Trained(pool, weights, lagrangian.history)


def train_unconstrained(setup: Setup, checkpoint: Path) -> Members:
    """The same model trained for accuracy alone, as one member."""
    problem = setup.task.unconstrained()
    rows = setup.rows["train"]
    if setup.config["model"]["name"] == "thresholds":
        compiled = CompiledProblem.of(problem, 1, rows.labels)
        return _mix_thresholds(setup, compiled).pool.members.subset(torch.tensor([0]))
    last_only = Lagrangian("lp", every=2**31)
    pool = _fit(setup, problem, last_only, 60, checkpoint, "Reference").pool
    assert pool is not None
    member = pool.members.subset(pool.trained.nonzero()[0]).cpu()
    sample = rows.thinned(_FULL_BATCH_ROWS * 10)
    scores = sample.each(lambda inputs, _: member.bank(member.project(inputs))[:, 0])
    member.offsets = setup.task.calibration(scores, sample.labels, setup.dataset)[None]
    return member


def _fit(
    setup: Setup, problem: Problem, lagrangian: Lagrangian, steps: int, checkpoint: Path, title: str
) -> Ensemble:
    config = setup.config
    split = setup.dataset.splits["train"]
    settings = dict(config["trainer"])
    model = dict(config["model"])
    batch_size = config["batch_size"]
    if batch_size is None and len(split.y) > _FULL_BATCH_ROWS:
        batch_size = _BATCH_SIZE
    epochs = settings.pop("max_epochs", None)
    given = settings.pop("max_steps")
    for key, count in (
        ("batch_size", batch_size),
        ("trainer.max_epochs", epochs),
        ("trainer.max_steps", given),
    ):
        if count is not None and not (isinstance(count, int) and count > 0):
            raise DerandError(f"{key} must be a whole number above 0, not {count!r}.")
    per_pass = math.ceil(len(split.y) / (batch_size or len(split.y)))
    if epochs or given:
        steps = min(given or math.inf, (epochs or math.inf) * per_pass)  # type: ignore[assignment]
    elif per_pass > 1:
        steps = max(steps * _MINIBATCH_FACTOR, per_pass)

    torch.manual_seed(config["seed"])
    module = _MODULES[model.pop("name")](problem, split.x, setup.compiled.output.width, **model)
    saver, plugin = checkpointing(checkpoint, config["checkpoint_seconds"])
    settings.setdefault("enable_model_summary", False)
    bar = [ProgressBar(title)] if settings.pop("enable_progress_bar", True) else []
    try:
        trainer = L.Trainer(
            **settings,
            max_steps=steps,
            callbacks=[lagrangian, saver, *bar],
            plugins=[plugin],
            logger=False,
            enable_progress_bar=False,
            use_distributed_sampler=False,
        )
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise DerandError(
            f"Lightning refuses the trainer.* settings: {' '.join(str(error).split())}"
        ) from error
    batch = (split.x, split.y, split.attributes)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DerandWarning)  # the run reviews the ensemble that it ends up with
        loader = TensorBatches(trainer, batch, batch_size, steps, config["seed"])
        trainer.fit(module, loader, ckpt_path=checkpoint if checkpoint.exists() else None)
    assert lagrangian.ensemble is not None
    return lagrangian.ensemble


def _mix_thresholds(setup: Setup, compiled: CompiledProblem) -> Trained:
    """Thresholds on one feature are linear members, so they go the same way as trained ones."""
    config = setup.config
    dataset = setup.dataset
    rows = setup.rows["train"]
    schema = dataset.schema
    score = config["model"]["score"]
    x = dataset.splits["train"].x
    numbers = {name.casefold(): name for name, kind in schema.input_types.items() if kind == "number"}
    if (name := numbers.get(str(score).casefold())) not in schema.feature_names:
        raise DerandError(
            f"model=thresholds needs model.score=COLUMN, a feature of numbers, not {score!r}. "
            f"{nearest(score, [name for name in numbers.values() if name in schema.feature_names])}"
        )
    feature = schema.feature_names.index(name)
    groups = schema.group_features if config["model"]["by_group"] else []
    side = rows.labels.attributes["group"] if groups else torch.zeros_like(rows.labels.y)
    thresholds, _ = search_thresholds(compiled, x[:, feature], side, len(groups) or 1, rows.labels)
    layers = [
        nn.utils.skip_init(nn.Linear, x.shape[1], 1, dtype=torch.float64).requires_grad_(False)
        for _ in thresholds
    ]
    for layer, cuts in zip(layers, thresholds, strict=True):
        layer.weight.zero_()[0, feature] = 1
        layer.weight[0, groups] = -cuts[: len(groups)]
        layer.bias[0] = 0 if groups else -cuts[0]
    members = Members.of(layers, compiled.output, rows.widest())
    terms = compiled.terms(count_members(members, compiled, rows))
    return Trained(
        Pool(members, terms, torch.ones(len(terms), dtype=torch.bool)), best_mixture(compiled, terms), []
    )
