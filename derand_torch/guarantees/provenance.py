"""Recognises the rows that a model was trained on, from digests that give away no single row.

A digest is over the rows' encoded features in any order, so it outlasts a change of the file's format.
"""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from hashlib import sha256
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from derand_torch.errors import DerandWarning
from derand_torch.guarantees.certificate import Certificate
from derand_torch.kernels.hashing import fingerprint

_BLOCK = 2**16  # rows hashed at once, since a table may be larger than memory
_REUSED = (
    "These rows include those that the model was trained on, so its figures are too good and prove nothing "
    "about new rows. Use rows that training did not see, such as those that splits.csv calls test."
)


def training_marks(features: Mapping[str, Tensor]) -> dict[str, Any]:
    """For a model's `origin`, from each split's features: the training rows, with "val", and with "test"."""
    splits = [features[split] for split in ("train", "val", "test") if split in features]
    prints = torch.cat([fingerprint([block]) for x in splits for block in x.split(_BLOCK)])
    ends = accumulate(map(len, splits))
    return {"trained_on": [{"rows": end, "digest": _in_any_order(prints[:end])} for end in ends]}


def noting_reuse(certificate: Certificate, origin: Mapping[str, Any], prints: Tensor) -> Certificate:
    """Warns if the rows with these fingerprints are, or begin with, a table that training read."""
    marks = origin.get("trained_on", [])
    if all(_in_any_order(prints[: mark["rows"]]) != mark["digest"] for mark in marks):
        return certificate
    warnings.warn(_REUSED, DerandWarning, stacklevel=3)
    return replace(certificate, assumptions=[_REUSED, *certificate.assumptions])


def _in_any_order(prints: Tensor) -> str:
    """NumPy sorts without the indices that triple torch's memory."""
    return digest_of([torch.from_numpy(np.sort(prints.cpu().numpy()))])


def digest_of(tensors: Iterable[Tensor]) -> str:
    digest = sha256()
    for tensor in tensors:
        digest.update(np.ascontiguousarray(tensor.cpu().numpy()).data)
    return digest.hexdigest()[:32]
