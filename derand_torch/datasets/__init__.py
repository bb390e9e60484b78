"""The named datasets. Each is a module here that defines `source(regression: bool) -> Source`."""

import importlib
import pkgutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from derand_torch.encoding.source import Source, as_names
from derand_torch.errors import DerandError, nearest
from derand_torch.tables.text import fold_name

EMBEDDED = Path(__file__).parents[1] / "data" / "datasets"  # users' programs read these files by path


def dataset_names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_"))


def named_source(name: str, *, regression: bool = False, groups: Sequence[str] | None = None) -> Source:
    """A dataset with its usual target and groups. Its file is fetched only when it is first read."""
    if name not in dataset_names():
        raise DerandError(f"There is no dataset {name!r}. {nearest(name, dataset_names())}")
    source = importlib.import_module(f"{__name__}.{name}").source(regression)
    if regression:
        source = replace(source, kind="regression")
    if groups is None or list(map(fold_name, as_names(groups))) == list(map(fold_name, source.groups)):
        return source
    return replace(source, groups=as_names(groups), protected=None)
