"""What a run works on, before anything is trained."""

from dataclasses import dataclass, replace

import pandas as pd

from derand_torch.app.settings.config import build_task, call_own
from derand_torch.app.settings.files import Config
from derand_torch.app.settings.interpolation import read_options
from derand_torch.app.tasks import Task
from derand_torch.datasets import named_source
from derand_torch.encoding.bands import with_bands
from derand_torch.encoding.group_probabilities import no_confidence
from derand_torch.encoding.prepare import Dataset, prepare
from derand_torch.encoding.source import Source, as_names, table_source
from derand_torch.encoding.splitting import SHARES
from derand_torch.errors import DerandError
from derand_torch.progress import stage
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.retraining.previous import Previous
from derand_torch.saving.save_load import load
from derand_torch.solvers.rows import Rows
from derand_torch.tables.missing_words import with_typed_forms


@dataclass(frozen=True)
class Setup:
    config: Config
    task: Task
    dataset: Dataset
    compiled: CompiledProblem
    previous: Previous | None  # the model to retrain from

    @property
    def rows(self) -> dict[str, Rows]:
        """By split."""
        return self.dataset.splits

    @property
    def is_network(self) -> bool:
        """Whether the model is trained by gradients. The members of any other are searched for."""
        model = self.config["model"]
        return "_target_" in model or model["name"] not in ("boosted", "thresholds")

    @staticmethod
    @stage("Reading and encoding the rows")
    def of(config: Config) -> "Setup":
        task = build_task(config)
        previous = _previous(config["model"].get("previous"))
        dataset = build_dataset(config, task, previous)
        compiled = CompiledProblem.of(
            task.problem(dataset), task.width(dataset), dataset.splits["train"].labels
        )
        return Setup(config, task, dataset, compiled, previous)

    def at_slack(self, slack: float) -> "Setup":
        """The rates stay the same, so members counted for one slack can be mixed for another."""
        task = replace(self.task, slack=slack)
        compiled = CompiledProblem(
            task.problem(self.dataset), self.compiled.output, self.rows["train"].labels
        )
        return replace(self, task=task, compiled=compiled)


def build_dataset(config: Config, task: Task, previous: Previous | None = None) -> Dataset:
    node = config["dataset"]
    if not (isinstance(config["seed"], int) and 0 <= config["seed"] < 2**32):
        raise DerandError(f"seed must be a whole number from 0 to 2³² − 1, not {config['seed']!r}.")
    if node["name"] == "table" or "_target_" in node:
        source = _own_source(config) if "_target_" in node else _file_source(node)
        source = replace(
            source,
            types=_types(node.get("types") or {}),
            missing=with_typed_forms(as_names(node.get("missing"))),
            skip_unlabelled=_flag(node.get("skip_unlabelled", False)),
        )
    else:
        source = named_source(node["name"], regression=task.is_regression(), groups=node["groups"])
    source = with_bands(source, node.get("bands") or {})
    if node["protected"] is not None:
        source = replace(source, protected=str(node["protected"]))
    if probabilities := as_names(node.get("group_probabilities")):
        _check_without_groups(config, task)
        source = replace(source, group_probabilities=probabilities, groups=[], protected=None)
    split = node.get("split")
    if split is not None:
        source = replace(source, split=None if isinstance(split, list) else str(split))
    boosted = config["model"].get("name") == "boosted"
    source = replace(
        source,
        weight=_name(node.get("weight")),
        score=_name(config["model"].get("score")),
        buckets=not boosted,
    )
    source = previous.read_alike(source) if previous else source
    columns, references = task.columns()
    dataset = prepare(
        source,
        seed=config["seed"],
        kind=node.get("kind") or ("regression" if task.is_regression() else None),
        columns=columns,
        references=references,
        use_groups=node["use_groups"] or config["model"].get("by_group", False),
        min_group_size=0 if task.min_group and node["min_group_size"] is None else node["min_group_size"],
        blank_is_group=task.blank_is_group,
        key=_name(node.get("key")),
        fractions=split if isinstance(split, list) else SHARES,
        merge_validation=boosted,
        inherit=previous.features_for if previous else None,
    )
    if (dataset.schema.kind == "regression") != task.is_regression():
        raise DerandError(
            f"The target {source.target!r} is read as {dataset.schema.kind}, which task={task.name} does not "
            "fit. For a quantity use task=histogram_matching, or task=custom with "
            "task.objective='squared_error()'. For classes set dataset.kind=multiclass."
        )
    return dataset


def _check_without_groups(config: Config, task: Task) -> None:
    """Refuse what needs each row's true group."""
    node = config["dataset"]
    needing = {f"dataset.{key}": node[key] for key in ("groups", "protected", "use_groups")}
    needing |= {"model.by_group": config["model"].get("by_group"), f"task={task.name}": task.needs_protected}
    if setting := next(filter(needing.get, needing), None):
        raise DerandError(
            f"{setting} needs each row's true group, and dataset.group_probabilities says it is unknown. "
            "Leave one of them out. A row whose group is known can have the probability 1 for it."
        )
    if task.confidence is not None:
        raise no_confidence()


def _previous(folder: object) -> Previous | None:
    if folder is None:
        return None
    model = load(str(folder))
    return Previous.of(model.module, model.schema)


def _file_source(node: Config) -> Source:
    roles = node["target"], node["positive"], node["groups"], node["drop"]
    return table_source(node["path"], *roles, read_options(node))


def _own_source(config: Config) -> Source:
    """The DataFrame that the user's function returns, whose columns get their roles as a file's do."""
    node = config["dataset"]
    if node.get("target") is None:
        raise DerandError("A table needs a target. Set dataset.target=...")
    frame = call_own(config, "dataset")
    if not isinstance(frame, pd.DataFrame):
        raise DerandError(f"dataset._target_ must return a pandas DataFrame, not a {type(frame).__name__}.")
    frame = frame.rename(columns=str).reset_index(drop=True)
    return Source(
        node["_target_"].rpartition(".")[2],
        lambda: [frame.copy()],
        str(node["target"]),
        node.get("positive"),
        as_names(node["groups"]),
        as_names(node.get("drop")),
    )


def _types(types: object) -> dict[str, str]:
    if not (isinstance(types, dict) and all(types.values())):
        raise DerandError(
            f"dataset.types gives columns a type, as in {{zip:category}}. It cannot be {types!r}."
        )
    return {str(name): str(type) for name, type in types.items()}


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise DerandError(f"dataset.skip_unlabelled is true or false, not {value!r}.")
    return value


def _name(value: object) -> str | None:
    """A column's name, which YAML may have read as a number."""
    return None if value is None else str(value)
