"""The user's own DataLoader, asked for each row that it can serve once and in a fixed order.

Only its sampler is exchanged. Its class, dataset, collate function and workers stay as they are.
"""

import random
from collections.abc import Iterable, Iterator, Sequence, Sized
from copy import copy, deepcopy
from itertools import chain
from operator import index
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from derand_torch.fitting.networks import distributed

_MOST_EPOCHS = 200  # that are drawn from a sampler to find its rows
_STATEFUL = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random, list, np.ndarray)


class Once(NamedTuple):
    loader: Iterable[Any]
    is_resampled: bool  # whether the original serves some rows more often than others


def each_row_once(outer: Any, rank: int, processes: int) -> Once:
    """For this process's share of the rows. A loader that has no row numbers is left to serve as it does."""
    if (loader := _dataloader_in(outer)) is None:
        return Once(getattr(outer, "each_row_once", outer), False)
    if isinstance(loader.dataset, IterableDataset):
        return Once(twin(outer, drop_last=False), False)
    slot, batches = _batching_of(loader)
    has_own_batches = batches is not None and type(batches) is not BatchSampler
    sampler = batches if has_own_batches else getattr(batches, "sampler", loader.sampler)
    if not (found := _rows_of(sampler, has_own_batches, processes > 1)):
        return Once(twin(outer), False)
    groups, is_resampled = found
    if has_own_batches:  # its batches stay apart, since their rows may be the only ones that fit together
        shares = ([row for row in group if row % processes == rank] for group in groups)
        return Once(twin(outer, **{slot: list(filter(None, shares))}), is_resampled)
    rows = (groups[0] if len(groups) == 1 else sorted(chain(*groups)))[rank::processes]
    batches = None if batches is None else BatchSampler(rows, batches.batch_size, drop_last=False)
    return Once(twin(outer, **{"sampler": rows, slot: batches}, drop_last=False), is_resampled)


def twin(outer: Any, **changes: Any) -> Any:
    """A copy that can be read while training reads the original, and leaves its random numbers alone."""
    loader: Any = _dataloader_in(outer)
    other = object.__new__(type(loader))
    own = {"sampler": _apart(loader.sampler), "batch_sampler": _apart(loader.batch_sampler)}
    vars(other).update(vars(loader) | own | changes, generator=None, persistent_workers=False, _iterator=None)
    if loader is outer:
        return other
    wrapper = object.__new__(type(outer))
    vars(wrapper).update({name: other if value is loader else value for name, value in vars(outer).items()})
    return wrapper


def is_distributed(outer: Any) -> bool:
    """Whether the processes share one dataset out. Otherwise each has rows of its own."""
    if (loader := _dataloader_in(outer)) is None:
        return False
    holders = loader, loader.sampler, loader.batch_sampler
    samplers = loader.batch_sampler, *(getattr(holder, "sampler", None) for holder in holders)
    return any(isinstance(sampler, DistributedSampler) for sampler in samplers)


def _dataloader_in(outer: Any) -> DataLoader[Any] | None:
    """Itself, or the only one that it wraps, as a prefetcher does."""
    parts = [outer] if isinstance(outer, DataLoader) else getattr(outer, "__dict__", {}).values()
    found = [part for part in parts if isinstance(part, DataLoader)]
    return found[0] if len(found) == 1 else None


def _batching_of(loader: DataLoader[Any]) -> tuple[str, Any]:
    """The attribute that makes the batches, and its value. With `batch_size=None`, a sampler may."""
    if loader.batch_sampler is None and isinstance(sampler := _unshared(loader.sampler), BatchSampler):
        return "sampler", sampler
    return "batch_sampler", loader.batch_sampler


def _unshared(sampler: Any) -> Any:
    """Lightning's wrapper has no public way back."""
    return sampler.dataset._sampler if type(sampler) is DistributedSamplerWrapper else sampler  # type: ignore[attr-defined]


def _rows_of(sampler: Any, is_batched: bool, is_shared: bool) -> tuple[list[Sequence[int]], bool] | None:
    """All processes' rows in groups without repeats, and whether the sampler favours some."""
    sampler = _unshared(sampler)
    if type(sampler) in (SequentialSampler, RandomSampler):
        return [range(len(sampler.data_source))], False
    if type(sampler) is DistributedSampler:
        return [range(len(sampler.dataset))], False  # type: ignore[arg-type]
    if type(sampler) is WeightedRandomSampler:
        return [sampler.weights.nonzero()[:, 0].tolist()], True
    if not isinstance(sampler, Sized):
        return None
    try:
        groups, is_resampled = _drawn(_apart(sampler), is_batched)
    except _NoRowNumbers:
        return None
    if is_shared:
        shares = distributed.gathered((groups, is_resampled))
        groups = list(_unseen(chain(*(own for own, _ in shares)), set()))
        is_resampled = any(flag for _, flag in shares)
    return groups, is_resampled


class _NoRowNumbers(Exception):
    pass


def _drawn(sampler: Any, is_batched: bool) -> tuple[list[Sequence[int]], bool]:
    """Draws epochs until as many have brought no new row as have brought one."""
    seen: set[int] = set()
    groups: list[Sequence[int]] = []
    fruitful = 0
    for epoch in range(_MOST_EPOCHS):
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
        served = [_numbers(batch) for batch in (sampler if is_batched else [sampler])]
        new = list(_unseen(served, seen))
        groups += new
        fruitful += bool(new)
        if epoch + 1 >= 2 * fruitful:
            break
    return groups, fruitful > 1 or sum(map(len, served)) != len(seen)


def _numbers(keys: Iterable[Any]) -> list[int]:
    keys = list(keys)
    try:
        return list(map(index, keys))
    except TypeError:
        raise _NoRowNumbers from None


def _unseen(groups: Iterable[Sequence[int]], seen: set[int]) -> Iterator[Sequence[int]]:
    for group in groups:
        if new := set(group) - seen:
            seen |= new
            yield sorted(new)


def _apart(sampler: Any) -> Any:
    """A copy with generators and counters of its own. Its dataset is not copied."""
    other = copy(sampler)
    for name, value in getattr(sampler, "__dict__", {}).items():
        if isinstance(value, Sampler):
            vars(other)[name] = _apart(value)
        elif isinstance(value, _STATEFUL):
            vars(other)[name] = (copy if isinstance(value, list | np.ndarray) else deepcopy)(value)
    return other
