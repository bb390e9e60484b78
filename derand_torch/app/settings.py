"""The config files, and the objects that a composed config describes."""

from dataclasses import fields, replace
from functools import cache
from pathlib import Path
from typing import Any

from hydra.utils import get_class
from omegaconf import OmegaConf

from derand_torch.app.tasks import Task
from derand_torch.data.named import named_source
from derand_torch.data.options import ReadOptions
from derand_torch.data.prepare import Dataset, prepare
from derand_torch.data.source import table_source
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
    given, known = config.get("strategy", {}), options("strategy")
    names = [
        name for name, node in known.items() if node["_target_"] == given.get("_target_", node["_target_"])
    ]
    names.sort(key=lambda name: (name == "auto", _ORDER.index(name) if name in _ORDER else len(_ORDER)))
    settings = {"seed": config["seed"]} | given
    return {
        name: _build({key: settings.get(key, value) for key, value in known[name].items()}) for name in names
    }


def build_dataset(config: Config, task: Task) -> Dataset:
    node = config["dataset"]
    if not (isinstance(config["seed"], int) and 0 <= config["seed"] < 2**32):
        raise DerandError(f"seed must be a whole number from 0 to 2³² − 1, not {config['seed']!r}.")
    if node["name"] == "table":
        reading = ReadOptions(**{field.name: node[field.name] for field in fields(ReadOptions)})
        source = table_source(
            node["path"], node["target"], node["positive"], node["groups"], node["drop"], reading
        )
    else:
        source = named_source(node["name"], regression=task.is_regression(), groups=node["groups"])
    if node["protected"] is not None:
        source = replace(source, protected=str(node["protected"]))
    columns, references = task.columns()
    dataset = prepare(
        source,
        seed=config["seed"],
        kind=node.get("kind") or ("regression" if task.is_regression() else None),
        columns=columns,
        references=references,
        use_groups=node["use_groups"] or config["model"].get("by_group", False),
        min_group_size=node["min_group_size"],
        key=node.get("key"),
    )
    if (dataset.schema.kind == "regression") != task.is_regression():
        raise DerandError(
            f"The target {source.target!r} is read as {dataset.schema.kind}, which task={task.name} does not "
            "fit. For a quantity use task=histogram_matching, or task=custom with "
            "task.objective='squared_error()'. For classes set dataset.kind=multiclass."
        )
    return dataset
