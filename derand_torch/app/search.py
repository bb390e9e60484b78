"""All of a run's training: each point of the search, and the reference, each through the cache."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import product

import torch
import torch.distributed as dist

from derand_torch.app.cache import cached
from derand_torch.app.one_training import Trained, train, train_unconstrained
from derand_torch.app.setup import Setup
from derand_torch.kernels.members import Members
from derand_torch.rates.problem import to_json
from derand_torch.solvers.rows import count_members
from derand_torch.strategies.best_iterate import best_index

_GROUP_OF = {"lr": "model", "step_size": "solver"}


def leads() -> bool:
    """Whether this is the process of a distributed run that writes and tracks."""
    return all(
        os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID")
    )


def train_all(setup: Setup) -> tuple[Trained, Members, dict[str, float]]:
    """The training that does best on the validation rows, the reference, and the settings that won."""
    search = {key: values for key, values in setup.config["search"].items() if values not in (None, [])}
    lists = (values if isinstance(values, list) else [values] for values in search.values())
    grid = [dict(zip(search, point, strict=True)) for point in product(*lists)]
    with _own_process_group():
        candidates = [_constrained(setup, point) for point in grid]
        about = [
            setup.dataset.protected,
            to_json(setup.task.unconstrained()),
            setup.config["task"].get("fprs"),
        ]
        reference = cached(setup, about, train_unconstrained, writes=leads())
    best = _best_on_validation(setup, candidates) if len(grid) > 1 else 0
    return candidates[best], reference, grid[best]


def _constrained(setup: Setup, point: dict[str, float]) -> Trained:
    config = setup.config | {
        _GROUP_OF[key]: setup.config[_GROUP_OF[key]] | {key: point[key]} for key in point
    }
    about = [to_json(setup.compiled.problem), config["solver"]]
    tree = cached(replace(setup, config=config), about, lambda *args: train(*args).to_tree(), writes=leads())
    return Trained.from_tree(tree)


def _best_on_validation(setup: Setup, candidates: list[Trained]) -> int:
    compiled = setup.compiled
    ensembles = (candidate.ensemble for candidate in candidates)
    tables = [each.expected(count_members(each.members, compiled, setup.rows["val"])) for each in ensembles]
    terms = compiled.terms(torch.stack(tables))
    return best_index(compiled.loss(terms), compiled.violation(terms))


@contextmanager
def _own_process_group() -> Iterator[None]:
    """Undo what a distributed training leaves behind, so that the next job of a sweep starts its own."""
    environment = dict(os.environ)
    yield
    if dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()
        os.environ.clear()
        os.environ.update(environment)
