"""The named datasets, each a module of `derand_torch.data.datasets`."""

import importlib
import pkgutil
from collections.abc import Sequence
from dataclasses import replace

from derand_torch.data import datasets
from derand_torch.data.cells import fold_name
from derand_torch.data.source import Source, as_names
from derand_torch.errors import DerandError, nearest


def dataset_names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(datasets.__path__))


def named_source(name: str, *, regression: bool = False, groups: Sequence[str] | None = None) -> Source:
    """A dataset with its usual target and groups. Its file is fetched only when it is first read."""
    if name not in dataset_names():
        raise DerandError(f"There is no dataset {name!r}. {nearest(name, dataset_names())}")
    source = importlib.import_module(f"{datasets.__name__}.{name}").source(regression)
    if regression:
        source = replace(source, kind="regression")
    if groups is None or list(map(fold_name, as_names(groups))) == list(map(fold_name, source.groups)):
        return source
    return replace(source, groups=as_names(groups), protected=None)
