"""Recognises the rows that a model was trained on, from digests that give away no single row.

A digest is over the rows' encoded features in any order, so it outlasts a change of the file's format.
"""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from hashlib import sha256
from typing import Any

import torch
from torch import Tensor

from derand_torch.errors import DerandWarning
from derand_torch.guarantees.certificate import Certificate
from derand_torch.kernels.hashing import fingerprint

_REUSED = (
    "These rows include those that the model was trained on, so its figures are too good and prove nothing "
    "about new rows. Use rows that training did not see, such as those that splits.csv calls test."
)


def training_marks(features: Mapping[str, Tensor]) -> dict[str, Any]:
    """For a model's `origin`, from each split's features: the training rows, with "val", and with "test"."""
    prints = [fingerprint([features[split]]) for split in ("train", "val", "test") if split in features]
    tables = (torch.cat(prints[: count + 1]) for count in range(len(prints)))
    return {
        "trained_on": [{"rows": len(table), "digest": digest_of([table.sort().values])} for table in tables]
    }


def noting_reuse(certificate: Certificate, origin: Mapping[str, Any], prints: Tensor) -> Certificate:
    """Warns if the rows with these fingerprints are, or begin with, a table that training read."""
    marks = origin.get("trained_on", [])
    if all(digest_of([prints[: mark["rows"]].sort().values]) != mark["digest"] for mark in marks):
        return certificate
    warnings.warn(_REUSED, DerandWarning, stacklevel=3)
    return replace(certificate, assumptions=[_REUSED, *certificate.assumptions])


def digest_of(tensors: Iterable[Tensor]) -> str:
    digest = sha256()
    for tensor in tensors:
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()[:32]
