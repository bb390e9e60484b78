"""Tells Hydra's interpolations from users' text that looks like one.

`fold${seed}` may be meant as the column `fold0`, or may be a column's own name. The table settles it.
"""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from omegaconf import DictConfig, OmegaConf

from derand_torch.errors import DerandError

if TYPE_CHECKING:  # a table is read only where a setting has a `${`, and its libraries are slow to import
    from derand_torch.tables.options import ReadOptions

# Settings that name a table's columns or cells, and those whose formulas may.
NAMES_IN_TABLE = (
    *("dataset.target", "dataset.positive", "dataset.protected", "dataset.missing", "dataset.groups"),
    *("dataset.drop", "dataset.key", "dataset.weight", "dataset.split", "model.score"),
    "dataset.group_probabilities",
)
FORMULAS = ("task.constraints", "task.objective")


def resolved(composed: DictConfig) -> Any:
    """The config as plain values. What the table itself spells with a `${` stays as it was typed."""
    if OmegaConf.select(composed, "dataset.path"):
        with warnings.catch_warnings(action="ignore"):  # the run reads the table again, and warns then
            _keep_location(composed)
            _keep_names(composed)
    return OmegaConf.to_container(composed, resolve=True)


def escaped(node: Any) -> Any:
    """Resolved values in the form that OmegaConf reads back as they are."""
    return _each_text(node, lambda text: re.sub(r"(\\*)\$\{", r"\1\1\\${", text))


def shielded(node: Any) -> Any:
    """Resolved values for Hydra's `instantiate`. It resolves twice, which no escape survives."""

    def as_call(text: str) -> Any:
        return {"_target_": "urllib.parse.unquote", "string": quote(text)} if "${" in text else text

    return _each_text(node, as_call)


def read_options(dataset: Any) -> "ReadOptions":
    from derand_torch.tables.options import ReadOptions

    return ReadOptions(**{field.name: dataset[field.name] for field in fields(ReadOptions)})


def _keep_location(composed: DictConfig) -> None:
    path = str(_typed(composed, "dataset.path"))
    if "${" in path and Path(path).expanduser().exists():
        composed.dataset.path = escaped(path)
    sheet = str(_typed(composed, "dataset.sheet"))
    if "${" in sheet:
        from derand_torch.tables.options import ReadOptions
        from derand_torch.tables.reader import read_chunks

        with suppress(DerandError):  # there is no such sheet
            next(read_chunks(str(composed.dataset.path), ReadOptions(sheet=sheet)))
            composed.dataset.sheet = escaped(sheet)


def _keep_names(composed: DictConfig) -> None:
    doubtful = [key for key in (*NAMES_IN_TABLE, *FORMULAS) if "${" in str(_typed(composed, key))]
    if not doubtful or not (spelled := set(_spelled_with_braces(composed))):
        return
    longest_first = "|".join(map(re.escape, sorted(spelled, key=len, reverse=True)))
    pattern = re.compile(rf"(?<!\\)(?:{longest_first})", re.IGNORECASE)
    for key in doubtful:
        kept = _each_text(_typed(composed, key), lambda text: pattern.sub(lambda at: escaped(at[0]), text))
        OmegaConf.update(composed, key, kept, merge=False)


def _spelled_with_braces(composed: DictConfig) -> Iterator[str]:
    """The table's column names and cells that hold a `${`."""
    from derand_torch.encoding.source import as_names
    from derand_torch.tables.reader import read_chunks

    roles = as_names(_typed(composed, "dataset.target")) + as_names(_typed(composed, "dataset.groups"))
    expected = [name for name in roles if "${" not in name]
    for chunk in read_chunks(str(composed.dataset.path), read_options(composed.dataset), expected=expected):
        for name, column in chunk.items():
            yield from (text for text in map(str, [name, *column.unique()]) if "${" in text)


def _typed(composed: DictConfig, key: str) -> Any:
    group, name = key.split(".")
    unresolved: Any = OmegaConf.to_container(composed[group])
    return unresolved.get(name)


def _each_text(node: Any, change: Callable[[str], Any]) -> Any:
    if isinstance(node, dict):
        return {key: _each_text(value, change) for key, value in node.items()}
    if isinstance(node, list):
        return [_each_text(value, change) for value in node]
    return change(node) if isinstance(node, str) else node
