"""The objects that a composed config describes."""

import inspect
import os
import sys
from pathlib import Path
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate
from omegaconf import OmegaConf

from derand_torch.app.settings.files import Config, options
from derand_torch.app.settings.interpolation import shielded
from derand_torch.app.tasks import Task
from derand_torch.errors import DerandError
from derand_torch.strategies.base import Strategy, check_name

_ORDER = ["threshold", "hashing", "varbin", "best_iterate", "draw", "lsh", "balanced"]  # the paper's first
_ONLY_BY_NAME = {"distill"}  # it does not apply to every model and task


def leads() -> bool:
    """Whether this is the process of a distributed run that writes and tracks."""
    ranks = ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID")
    return all(os.environ.get(name, "0") == "0" for name in ranks)


def build(node: Config) -> Any:
    """Hydra's `instantiate`, whose wrapping would bury a message meant for the user."""
    try:
        return instantiate(shielded(node), _convert_="all")
    except InstantiationException as error:
        if isinstance(error.__cause__, DerandError):
            raise error.__cause__ from None
        raise


def build_task(config: Config) -> Task:
    for key, value in (
        ("task.slack", config["task"].get("slack", 0)),
        ("frontier.at", config["frontier"]["at"] or 0),
    ):
        if not isinstance(value, int | float):
            raise DerandError(f"{key} must be a number, not {value!r}.")
        if value > 1:
            raise DerandError(f"{key} is a share of at most 1. For {value:g}%, write {value / 100:g}.")
    task = build(config["task"])
    if config["frontier"]["at"] is not None and not task.frontier_slacks():
        raise DerandError(
            f"task={task.name} has no constraints, so it has no frontier. Leave frontier.at out."
        )
    return task


def build_strategies(config: Config) -> dict[str, Strategy]:
    """The chosen strategy, or all with `auto` last. Each takes those `strategy.*` settings that it has."""
    given = config.get("strategy", {})
    known = options("strategy")
    if "_target_" in given:
        own = next((node for node in known.values() if node["_target_"] == given["_target_"]), given)
        nodes = [{key: value for key, value in given.items() if key in own}]
    else:
        names = sorted(
            known.keys() - _ONLY_BY_NAME, key=lambda name: (name == "auto", [*_ORDER, name].index(name))
        )
        defaults = (_resolved(known[name], config) for name in names)
        nodes = [{key: given.get(key, value) for key, value in node.items()} for node in defaults]
    strategies = {strategy.name: strategy for strategy in map(build, nodes)}
    for name in strategies:
        check_name(name)
    return strategies


def _resolved(strategy: Config, config: Config) -> Any:
    """A strategy's file, with the settings of the run that it refers to."""
    referred = {key: config[key] for key in ("seed", "protocol") if key in config}
    return OmegaConf.to_container(OmegaConf.create(referred | {"strategy": strategy}).strategy, resolve=True)


def has_own(config: Config, group: str) -> bool:
    return not config.get(group, {}).get("_target_", "derand_torch.").startswith("derand_torch.")


def find_in_working_folder() -> None:
    """`python train.py` finds the modules beside it, and so should `derand train`."""
    if (folder := str(Path.cwd())) not in sys.path:
        sys.path.append(folder)


def call_own(config: Config, group: str, **offered: Any) -> Any:
    """Call the group's target with the user's settings, and those of ours and of `offered` that it names."""
    node = config[group]
    try:
        named = inspect.signature(get_object(node["_target_"])).parameters
    except (ImportError, TypeError, ValueError) as error:
        raise DerandError(
            f"{group}._target_={node['_target_']} is not a class or function that can be imported "
            f"({error.__cause__ or error}). Give its full name, such as my_file.MyClass."
        ) from error
    ours = {key for option in options(group).values() for key in option}
    settings = {key: v for key, v in node.items() if key not in ours or (key in named and v is not None)}
    make = build(settings | {"_partial_": True})
    arguments = {name: value for name, value in offered.items() if name in named}
    try:
        inspect.signature(make).bind(**arguments)
    except (TypeError, ValueError) as error:
        raise DerandError(
            f"{group}._target_={node['_target_']} cannot be called with its settings: "
            f"{error.__cause__ or error}. Give it arguments as {group}.NAME=VALUE."
        ) from error
    return make(**arguments)
