"""Recognises the rows that a model was trained on, from digests that give away no single row.

A digest is over the rows' encoded features in any order, so it outlasts a change of the file's format.
"""

from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from derand_torch.kernels.members import Members
from derand_torch.solvers.rows import Rows


def training_record(rows: Rows, members: Members) -> dict[str, Any]:
    """For a model's `origin`: what a certificate needs to know of the rows that it was fitted to."""
    weighted = {"weighted": True} if rows.has_users_weights else {}
    if rows.is_sample:  # no later table equals it
        return weighted
    return training_marks([rows.fingerprints(members)]) | weighted


def training_marks(fingerprints: Sequence[Tensor]) -> dict[str, Any]:
    """Of the training rows, and of those together with each further part of their table."""
    joined = torch.cat(list(fingerprints))
    ends = accumulate(map(len, fingerprints))
    return {"trained_on": [{"rows": end, "digest": _in_any_order(joined[:end])} for end in ends]}


def reused_rows(origin: Mapping[str, Any], fingerprints: Tensor) -> int:
    """How many rows trained the model, if these rows begin or end with a table that training read."""
    marks = origin.get("trained_on", [])
    for mark in marks:
        ends = fingerprints[: mark["rows"]], fingerprints[-mark["rows"] :]
        if mark["digest"] in map(_in_any_order, ends):
            return marks[0]["rows"]
    return 0


def _in_any_order(prints: Tensor) -> str:
    """NumPy sorts without the indices that triple torch's memory."""
    return digest_of([torch.from_numpy(np.sort(prints.cpu().numpy()))])


def digest_of(tensors: Iterable[Tensor]) -> str:
    digest = sha256()
    for tensor in tensors:
        digest.update(np.ascontiguousarray(tensor.cpu().numpy()).data)
    return digest.hexdigest()[:32]
