"""From a source to encoded train, validation and test splits, in at most two passes over the table."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from derand_torch.encoding.derived import label_column
from derand_torch.encoding.roles import assign_roles, fit_attributes, fit_features
from derand_torch.encoding.schema import GROUP, Schema
from derand_torch.encoding.source import Source, as_names
from derand_torch.encoding.summary import check_labels, summarise
from derand_torch.encoding.target import fit_target
from derand_torch.errors import DerandError, nearest
from derand_torch.tables.text import column_of
from derand_torch.tables.values import look_up, to_keys, to_levels

SPLITS = ("train", "val", "test")
SAMPLE_CELLS = 20_000_000  # encodings are fitted on the training rows of a sample this large
MEMORY_BYTES = 2**30  # a larger feature matrix lives in a file
BLOCK_CELLS = 2**23  # features encoded at a time


@dataclass
class Split:
    x: Tensor  # [rows, d] float32
    y: Tensor  # class indices, or float32 in [0, 1]
    attributes: dict[str, Tensor]
    key: Tensor | None
    rows: Tensor  # data rows of the input file, from 0


@dataclass
class Dataset:
    name: str
    splits: dict[str, Split]
    schema: Schema
    summary: list[tuple[str, str, str]]  # column, role, what was understood
    notes: list[str]
    digest: str
    protected: str | None


def prepare(
    source: Source,
    *,
    seed: int,
    kind: str | None = None,
    columns: Sequence[str] = (),
    references: Sequence[str] = (),
    use_groups: bool = False,
    min_group_size: int | None = None,
    key: str | None = None,
    fractions: Sequence[float] = (4 / 9, 2 / 9, 1 / 3),
    scratch: Path | None = None,
) -> Dataset:
    """Split a source at random by `seed`, fit its encoding on the training rows, and encode every row.

    `columns` become attributes under their names, and so do `references`, which hold earlier decisions.
    `min_group_size` defaults to 50 rows, or a twentieth of a table that has under 1,000.
    """
    if use_groups and not source.groups:
        raise DerandError("dataset.use_groups needs group columns. Set dataset.groups=[column].")
    references = as_names(references)
    chunks = iter(source.chunks())
    first = next(chunks)
    roles = assign_roles(source, list(first.columns), as_names(columns), references, key)
    labels, sample, sampled = _survey(chain([first], chunks), roles.label_columns)
    parts = _split(source, labels, seed, fractions)

    in_train = np.isin(sampled, parts["train"], kind="table")
    train = sample[in_train]
    derived = {name: rule.fit(train) for name, rule in roles.derived.items()}
    outcome = label_column(labels, roles.target, derived)
    target = fit_target(outcome, parts["train"], kind or source.kind, source.positive)
    if references and not target.codes:
        raise DerandError(
            f"Earlier decisions in {references[0]!r} need a target with classes, not a quantity."
        )
    attributes, notes = fit_attributes(roles, labels, derived, min_group_size)
    schema = Schema(
        target, [], attributes, references, derived, use_groups, roles.key, list(source.headerless)
    )
    protected = _protected(schema, source.protected)
    y, codes = schema.labelled(labels)
    notes += check_labels(schema, y[parts["train"]], codes[GROUP][parts["train"]] if roles.groups else None)
    schema.features, left_out, doubts = fit_features(source, roles, train, y.numpy()[sampled[in_train]])
    if not schema.features:
        doubts.append("No column is left as a feature.")

    whole = len(sample) == len(labels)
    x, keys, digest = _encode(schema, [sample] if whole else source.chunks(), parts, scratch)
    for values in (y, *codes.values()):
        digest.update(values.numpy().data)
    digest.update(json.dumps([schema.kind, schema.levels]).encode())
    rows = labels.index.to_numpy(np.int64)
    splits = {
        name: Split(
            torch.from_numpy(x[name]),
            y[part],
            {attribute: values[part] for attribute, values in codes.items()},
            None if keys is None else torch.from_numpy(keys[part]),
            torch.from_numpy(rows[part]),
        )
        for name, part in parts.items()
    }
    summary = summarise(schema, roles, left_out, list(first.columns))
    return Dataset(source.name, splits, schema, summary, notes + doubts, digest.hexdigest()[:32], protected)


def _survey(
    chunks: Iterable[pd.DataFrame], wanted: list[str]
) -> tuple[pd.DataFrame, pd.DataFrame, np.ndarray]:
    """The `wanted` columns of all rows, a bounded sample of whole rows, and the sample's positions.

    The sample depends on positions alone, so it is the same however the file was cut into chunks.
    """
    labels = []
    pieces = []
    count = 0
    stride = 1

    def thinned(frame: pd.DataFrame, positions: np.ndarray) -> tuple[pd.DataFrame, np.ndarray]:
        kept = pd.util.hash_array(positions) % stride == 0
        return (frame, positions) if kept.all() else (frame[kept], positions[kept])

    for chunk in chunks:
        labels.append(chunk[wanted].copy())
        pieces.append(thinned(chunk, np.arange(count, count := count + len(chunk))))
        while count * chunk.shape[1] > SAMPLE_CELLS * stride:
            stride *= 2
            pieces = [thinned(*piece) for piece in pieces]
    frames, positions = zip(*(piece for piece in pieces if len(piece[1])), strict=True)
    return pd.concat(labels), pd.concat(frames), np.concatenate(positions)


def _split(
    source: Source, labels: pd.DataFrame, seed: int, fractions: Sequence[float]
) -> dict[str, np.ndarray]:
    """The positions of each split's rows, ascending."""
    if len(fractions) != 3 or min(fractions) <= 0 or not np.isclose(sum(fractions), 1):
        raise DerandError(
            f"The split fractions {list(fractions)} must be three positive numbers that sum to 1."
        )
    if source.split:
        names = {name: index for index, name in enumerate(SPLITS)}
        assigned = look_up(to_levels(column_of(labels, source.split)), names)
        if (assigned < 0).any():
            raise DerandError(
                f"Column {source.split!r} may hold only {', '.join(SPLITS)}. Correct the others."
            )
    else:
        ends = np.round(np.cumsum(fractions[:2]) * len(labels))
        assigned = np.searchsorted(
            ends, np.random.default_rng(seed % 2**64).permutation(len(labels)), "right"
        )
    parts = {name: np.flatnonzero(assigned == index) for index, name in enumerate(SPLITS)}
    if empty := [name for name, part in parts.items() if not len(part)]:
        raise DerandError(
            f"{source.name} has {len(labels)} rows, which leaves none for {empty[0]}. Add more rows."
        )
    return parts


def _encode(
    schema: Schema, chunks: Iterable[pd.DataFrame], parts: dict[str, np.ndarray], scratch: Path | None
) -> tuple[dict[str, np.ndarray], np.ndarray | None, "hashlib._Hash"]:
    """Each split's features, every row's key, and a hash of both and of the split."""
    width = len(schema.feature_names)
    count = sum(map(len, parts.values()))
    ends = np.cumsum([len(part) for part in parts.values()])
    slots = np.empty(count, np.int64)
    slots[np.concatenate(list(parts.values()))] = np.arange(count)
    x = _allocate(count, width, scratch)
    keys = np.empty(count if schema.key else 0, np.int64)
    done = 0
    digest = hashlib.sha256()
    step = max(1, BLOCK_CELLS // width)
    changed = DerandError("The table changed while it was being read. Run again once it is written.")
    for chunk in chunks:
        for start in range(0, len(chunk), step):
            block = chunk.iloc[start : start + step]
            where = slice(done, done := done + len(block))
            if done > count:
                raise changed
            x[slots[where]] = features = schema.feature_matrix(block)[0]
            digest.update(features.data)
            if schema.key:
                keys[where] = to_keys(block[schema.key])
    if done < count:
        raise changed
    for values in (keys, slots, ends):
        digest.update(values.data)
    return dict(zip(parts, np.split(x, ends[:-1]), strict=True)), keys if schema.key else None, digest


def _allocate(rows: int, width: int, scratch: Path | None) -> np.ndarray:
    size = 4 * rows * width
    if size <= MEMORY_BYTES:
        return np.empty((rows, width), np.float32)
    folder = Path(scratch or tempfile.gettempdir())
    folder.mkdir(parents=True, exist_ok=True)
    # Writing through a mapping to a full disk would kill the process without a message.
    if shutil.disk_usage(folder).free < size:
        raise DerandError(f"The features need {size / 1e9:.1f} GB in {folder}. Free the space or set TMPDIR.")
    with tempfile.TemporaryFile(dir=folder) as file:  # the mapping keeps the nameless file alive
        return np.memmap(file, np.float32, "w+", shape=(rows, width))


def _protected(schema: Schema, name: str | None) -> str | None:
    if name is None or GROUP not in schema.attributes:
        return None
    group = schema.attributes[GROUP]
    (code,) = group.encode([pd.Series([name])])
    if code < 0:
        raise DerandError(f"dataset.protected={name!r} is not a group. {nearest(name, group.levels)}")
    return group.levels[code]
