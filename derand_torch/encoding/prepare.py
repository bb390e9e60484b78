"""From a source to encoded train, validation and test splits, in at most three passes over the table."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from derand_torch.encoding.bands import require_rows_in_bands
from derand_torch.encoding.derived import banded, label_column
from derand_torch.encoding.features import Feature
from derand_torch.encoding.inheritance import completed, widened
from derand_torch.encoding.labelling import labelled, labels_in, sources_in
from derand_torch.encoding.roles import Roles, assign_roles, fit_attributes, fit_features
from derand_torch.encoding.schema import GROUP, Schema, with_missing
from derand_torch.encoding.source import Source, as_names
from derand_torch.encoding.splitting import (
    SHARES,
    Parts,
    shared_keys,
    split_at_random,
    split_by_column,
    without_validation,
)
from derand_torch.encoding.summary import (
    check_blindness,
    check_guessed_kind,
    check_labels,
    check_weights,
    summarise,
)
from derand_torch.encoding.target import Target, banded_target, fit_target, unlabelled
from derand_torch.errors import DerandError, nearest
from derand_torch.kernels.hashing import fingerprint
from derand_torch.rates.problem import Problem
from derand_torch.solvers.rows import Rows
from derand_torch.tables.header import is_numbered
from derand_torch.tables.values import to_keys, to_levels

SAMPLE_CELLS = 20_000_000  # encodings are fitted on the training rows of a sample this large
MEMORY_BYTES = 2**30  # a larger feature matrix lives in a file
BLOCK_CELLS = 2**23  # features encoded at a time
_KIND_OF_TYPE = {"number": "regression", "boolean": "binary"}


@dataclass
class Dataset:
    name: str
    splits: dict[str, Rows]  # train, val if it has rows, and test
    positions: dict[str, Tensor]  # each split's data rows in the input file, from 0
    schema: Schema
    summary: list[tuple[str, str, str]]  # column, role, what was understood
    notes: list[str]
    digest: str
    protected: str | None
    skipped_rows: int  # for lack of a label
    skipped_fingerprints: list[Tensor]  # by which an audit knows the table once their labels have come
    score: str | None = None  # the feature that holds the user's own score


def prepare(
    source: Source,
    *,
    seed: int,
    kind: str | None = None,
    columns: Sequence[str] = (),
    references: Sequence[str] = (),
    use_groups: bool = False,
    min_group_size: int | None = None,
    blank_is_group: bool = True,
    key: str | None = None,
    fractions: Sequence[float] = SHARES,
    merge_validation: bool = False,
    inherit: Callable[[Target, pd.DataFrame], list[Feature]] | None = None,
    scratch: Path | None = None,
) -> Dataset:
    """Split a source, fit its encoding on the training rows, and encode every row.

    `columns` become attributes under their names, and so do `references`, which hold earlier decisions.
    `min_group_size` defaults to 50 rows, or a twentieth of a table that has under 1,000.
    `merge_validation` trains on the validation rows too, and leaves the test rows as they are.
    `inherit` gives the features of an earlier model for the target and the columns, which the encoding keeps.
    """
    if use_groups and not source.groups:
        raise DerandError("dataset.use_groups needs group columns. Set dataset.groups=[column].")
    references = as_names(references)
    chunks = iter(source.chunks())
    first = next(chunks)
    header = list(first.columns)
    roles = assign_roles(source, header, as_names(columns), references, key)
    skipped: list[int] = []
    labels, sample, sampled = _survey(
        _usable(chain([first], chunks), source, roles, skipped), roles.label_columns
    )
    keys = to_keys(labels[roles.key]) if roles.key else None
    if roles.split:
        parts = split_by_column(labels[roles.split])
    else:
        parts = split_at_random(len(labels), keys, fractions, seed)
    if merge_validation:
        parts = without_validation(parts)

    in_train = np.isin(sampled, parts["train"], kind="table")
    derived = {name: rule.fit(sample[in_train]) for name, rule in roles.derived.items()}
    outcome = label_column(labels, roles.target, derived)
    kind = kind or source.kind or _KIND_OF_TYPE.get(roles.types.get(roles.target, ""))
    require_rows_in_bands(labels, derived)
    if roles.target in banded(derived):
        target = banded_target(outcome, kind, source.positive)
        kind = target.kind
    else:
        target = fit_target(outcome, parts["train"], kind, source.positive)
    if references and not target.codes:
        raise DerandError(
            f"Earlier decisions in {references[0]!r} need a target with classes, not a quantity."
        )
    attributes, notes = fit_attributes(roles, labels, derived, min_group_size, blank_is_group)
    headerless = header if is_numbered(header) else list(source.headerless)
    schema = Schema(
        target,
        [],
        attributes,
        references,
        derived,
        use_groups,
        roles.key,
        headerless,
        roles.weight,
        source.missing,
        roles.group_probabilities,
    )
    if sum(skipped):
        notes.append(f"Rows without a label in {roles.target!r} are left out: {sum(skipped):,}.")
    if kind is None and source.features is None:
        notes += check_guessed_kind(schema)
    if keys is not None and (shared := shared_keys(keys, parts)):
        notes.append(
            f"{shared:,} values of the key {roles.key!r} have rows in several splits of {roles.split!r}, "
            "so held-out figures may be too good. Give all rows of a key one split."
        )
    weights = schema.weights(labels)
    if weights is not None:
        check_weights(labels[roles.weight], weights, parts)
    protected = _protected(schema, source.protected)
    sources = sources_in(schema, labels, list(schema.levels))
    _, known = labelled(schema, Problem(), len(labels), labels_in(schema, labels), sources, to_levels)
    known = replace(known, key=None if keys is None else torch.from_numpy(keys), weight=weights)
    y = known.y
    notes += check_labels(
        schema, y[parts["train"]], known.attributes[GROUP][parts["train"]] if roles.groups else None
    )
    schema.features, left_out, doubts = fit_features(
        source, roles, sample, in_train, y.numpy()[sampled[in_train]]
    )
    if inherit:
        earlier = inherit(target, sample.filter([feature.column for feature in schema.features]))
        schema.features = completed([widened(feature, earlier) for feature in schema.features], earlier)
    doubts += check_blindness(schema, source, roles, header)
    if not schema.features:
        doubts.append("No column is left as a feature.")

    whole = len(sample) == len(labels)
    rows_again = [sample] if whole else _usable(source.chunks(), source, roles, [])
    x, digest = _encode(schema, rows_again, keys, parts, scratch)
    for values in (y, *known.as_columns().values()):
        digest.update(values.contiguous().numpy().data)
    digest.update(json.dumps([schema.kind, schema.levels]).encode())
    rows = labels.index.to_numpy(np.int64)
    return Dataset(
        source.name,
        {
            name: Rows.of(torch.from_numpy(x[name]), known[torch.from_numpy(part)])
            for name, part in parts.items()
        },
        {name: torch.from_numpy(rows[part]) for name, part in parts.items()},
        schema,
        summarise(schema, roles, left_out, sample),
        notes + doubts,
        digest.hexdigest()[:32],
        protected,
        sum(skipped),
        _skipped_fingerprints(schema, source, roles) if sum(skipped) else [],
        roles.score,
    )


def _usable(
    chunks: Iterable[pd.DataFrame], source: Source, roles: Roles, skipped: list[int]
) -> Iterator[pd.DataFrame]:
    """The chunks with the user's missing words applied. Rows that are left out are counted in `skipped`."""
    untouched = {name for name, role in roles.taken.items() if role in ("key", "split", "weight", "dropped")}
    untouched -= set(roles.slices.values())
    kept = 0
    for chunk in chunks:
        chunk = with_missing(chunk, [name for name in chunk if name not in untouched], source.missing)
        if source.skip_unlabelled:
            blank = unlabelled(label_column(chunk, roles.target, roles.derived))
            skipped.append(int(blank.sum()))
            chunk = chunk[~blank]
        kept += len(chunk)
        yield chunk
    if not kept:
        raise DerandError(f"No row has a label in {roles.target!r}. Check dataset.target.")


def _skipped_fingerprints(schema: Schema, source: Source, roles: Roles) -> list[Tensor]:
    step = max(1, BLOCK_CELLS // len(schema.feature_names))
    found = []
    with suppress(DerandError):  # rows that are left out need not be readable
        for chunk in _usable(source.chunks(), replace(source, skip_unlabelled=False), roles, []):
            rows = chunk[unlabelled(label_column(chunk, roles.target, roles.derived))]
            for start in range(0, len(rows), step):
                x, _ = schema.feature_matrix(rows.iloc[start : start + step])
                found.append(fingerprint([torch.from_numpy(x)]))
    return [torch.cat(found)] if found else []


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


def _encode(
    schema: Schema,
    chunks: Iterable[pd.DataFrame],
    keys: np.ndarray | None,
    parts: Parts,
    scratch: Path | None,
) -> tuple[dict[str, np.ndarray], "hashlib._Hash"]:
    """Each split's features, and a hash of them, the keys and the split."""
    width = len(schema.feature_names)
    count = sum(map(len, parts.values()))
    ends = np.cumsum([len(part) for part in parts.values()])
    slots = np.empty(count, np.int64)
    slots[np.concatenate(list(parts.values()))] = np.arange(count)
    x = _allocate(count, width, scratch)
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
    if done < count:
        raise changed
    for values in (slots, ends) if keys is None else (keys, slots, ends):
        digest.update(values.data)
    return dict(zip(parts, np.split(x, ends[:-1]), strict=True)), digest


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
