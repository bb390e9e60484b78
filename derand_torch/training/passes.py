"""One pass over the rows of a user's loader, apart from the passes that training makes."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import islice
from typing import Any

import lightning as L
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from derand_torch.errors import DerandError

_OF_ALL_ROWS = (RandomSampler, SequentialSampler, DistributedSampler)


def training_pass(trainer: L.Trainer) -> Iterable[Any]:
    """A stream may never end, so it is read only as far as training will read it."""
    loader = _single(trainer.train_dataloader)
    limits = []
    if _is_stream(loader):
        if isinstance(trainer.limit_train_batches, int):
            limits.append(trainer.limit_train_batches)
        if trainer.max_steps > 0 and not hasattr(loader, "one_pass"):
            limits.append(trainer.max_steps * trainer.accumulate_grad_batches)
    yield from islice(_one_pass(loader, trainer), min(limits, default=None))


def validation_pass(trainer: L.Trainer) -> Iterable[Any]:
    """A stream is read only as far as validation reads it."""
    loader = validation_loader(trainer)
    is_limited = _is_stream(loader) and isinstance(trainer.limit_val_batches, int)
    yield from islice(_one_pass(loader, trainer), (is_limited and int(trainer.limit_val_batches)) or None)


def validation_loader(trainer: L.Trainer) -> Any:
    require_validation(trainer)
    loader = trainer.val_dataloaders
    return _single(_validation_source(trainer).dataloader() if loader is None else loader)


def evaluation_passes(trainer: L.Trainer) -> list[Iterable[Any]]:
    """For each loader of `validate` or `test`, as far as Lightning has read it."""
    loaders = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
    counts = trainer.num_test_batches if trainer.testing else trainer.num_val_batches
    limits = [None if math.isinf(count) else int(count) for count in counts]
    pairs = zip(CombinedLoader(loaders).flattened, limits, strict=True)
    return [islice(_one_pass(_single(loader), trainer), limit) for loader, limit in pairs]


def has_validation(trainer: L.Trainer) -> bool:
    return trainer.val_dataloaders is not None or _validation_source(trainer).is_defined()


def require_validation(trainer: L.Trainer) -> None:
    if not has_validation(trainer):
        raise DerandError("This needs rows that were not trained on. Pass a validation loader to fit().")


def _validation_source(trainer: L.Trainer) -> Any:
    """Lightning shows the loader in public only to a module that has a `validation_step`."""
    return trainer.fit_loop.epoch_loop.val_loop._data_source


def _is_stream(loader: Any) -> bool:
    return isinstance(getattr(loader, "dataset", None), IterableDataset) or not isinstance(loader, Sized)


def _single(loader: Any) -> Any:
    if isinstance(loader, list | tuple) and len(loader) == 1:
        (loader,) = loader
    if isinstance(loader, list | tuple | Mapping):
        raise DerandError("Rates are counted on one loader's rows. Join the datasets in one DataLoader.")
    if isinstance(loader, Iterator):
        raise DerandError("The rows are read more than once, but an iterator is used up. Pass a DataLoader.")
    return loader


def _one_pass(loader: Any, trainer: L.Trainer) -> Iterable[Any]:
    """This process's rows in a fixed order, with none dropped or repeated to even out batches or classes."""
    if hasattr(loader, "one_pass"):
        return loader.one_pass()
    if not isinstance(loader, DataLoader):
        return loader
    # A copy, since a loader with persistent workers has one iterator, which training is using.
    copy = object.__new__(type(loader))
    vars(copy).update(vars(loader), persistent_workers=False, _iterator=None)
    rows = _row_numbers(loader, trainer)
    if rows is None and not isinstance(loader.dataset, IterableDataset):
        return copy
    return DataLoader(
        loader.dataset,
        batch_size=loader.batch_size,
        sampler=rows,
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
    )


def _row_numbers(loader: Any, trainer: L.Trainer) -> Sequence[int] | None:
    """None where only the user's own sampler knows them."""
    if loader.batch_size is None and loader.batch_sampler is not None:
        return None
    sampler = loader.sampler
    # Without a distributed sampler, the loader holds rows that the user has shared out already.
    first, stride = (
        (sampler.rank, sampler.num_replicas) if isinstance(sampler, DistributedSampler) else (0, 1)
    )
    if isinstance(getattr(trainer.train_dataloader, "sampler", None), DistributedSampler) and stride == 1:
        # A validation loader that Lightning has not opened is shared out as the training loader is.
        first = trainer.global_rank
        stride = trainer.world_size
    if isinstance(sampler, DistributedSampler):  # Lightning wraps most samplers, and has no public way back
        sampler = getattr(sampler.dataset, "_sampler", sampler)
    if type(sampler) is SubsetRandomSampler:
        return sorted(map(int, sampler.indices))[first::stride]
    if type(sampler) is WeightedRandomSampler:
        return sampler.weights.nonzero()[first::stride, 0].tolist()
    return range(len(loader.dataset))[first::stride] if type(sampler) in _OF_ALL_ROWS else None
