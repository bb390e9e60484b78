"""The config files, and the objects that a composed config describes."""

from functools import cache
from pathlib import Path
from typing import Any

from hydra.utils import get_class
from omegaconf import OmegaConf

from derand_torch.app.tasks import Task
from derand_torch.errors import DerandError
from derand_torch.strategies.base import Strategy

Config = dict[str, Any]

_PACKAGE = Path(__file__).resolve().parent.parent
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
OUTPUTS = Path("outputs")

_ORDER = ["threshold", "hashing", "varbin", "best_iterate", "draw", "lsh", "balanced"]  # the paper's first


@cache
def options(group: str) -> dict[str, Config]:
    """The files of a config group, by name, as they are written."""
    paths = sorted((CONF / group).glob("*.yaml"))
    return {path.stem: OmegaConf.to_container(OmegaConf.load(path)) for path in paths}  # type: ignore[misc]


def _build(node: Config) -> Any:
    return get_class(node["_target_"])(**{key: value for key, value in node.items() if key != "_target_"})


def build_task(config: Config) -> Task:
    for key, value in (
        ("task.slack", config["task"].get("slack", 0)),
        ("frontier.at", config["frontier"]["at"] or 0),
    ):
        if not isinstance(value, int | float):
            raise DerandError(f"{key} must be a number, not {value!r}.")
        if value > 1:
            raise DerandError(f"{key} is a share of at most 1. For {value:g}%, write {value / 100:g}.")
    task = _build(config["task"])
    if config["frontier"]["at"] is not None and not task.frontier_slacks():
        raise DerandError(
            f"task={task.name} has no constraints, so it has no frontier. Leave frontier.at out."
        )
    return task


def build_strategies(config: Config) -> dict[str, Strategy]:
    """The chosen strategy, or all with `auto` last. Each takes those `strategy.*` settings that it has."""
    given = config.get("strategy", {})
    known = options("strategy")
    names = [
        name for name, node in known.items() if node["_target_"] == given.get("_target_", node["_target_"])
    ]
    names.sort(key=lambda name: (name == "auto", _ORDER.index(name) if name in _ORDER else len(_ORDER)))
    settings = {"seed": config["seed"]} | given
    return {
        name: _build({key: settings.get(key, value) for key, value in known[name].items()}) for name in names
    }
