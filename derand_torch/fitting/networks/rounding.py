"""Networks in a precision of the user's choice, and the rows whose decisions its rounding could change."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from derand_torch.errors import DerandError
from derand_torch.kernels.deterministic import Deterministic
from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.members import Members
from derand_torch.kernels.network_bank import NetworkBank
from derand_torch.solvers.ensemble import Ensemble
from derand_torch.solvers.rows import Rows

_DTYPES = {"float32": torch.float32, "float64": torch.float64}
_LAST_PLACES = 64  # of a network's largest score, by which another batch or device is taken to move any


def dtype_of(dtype: Any) -> torch.dtype | None:
    """YAML gives its name."""
    name = str(dtype).removeprefix("torch.")
    if dtype is not None and name not in _DTYPES:
        raise DerandError(
            f"dtype is torch.float32 or torch.float64, not {dtype!r}. In less, decisions would vary with the "
            "batch, so a network that was trained in half precision ships in float32."
        )
    return _DTYPES.get(name)


def in_precision(ensemble: Ensemble, dtype: torch.dtype) -> Ensemble:
    """A copy whose networks run in `dtype`. Linear ones are exact, and stay as they are."""

    def converted(members: Members) -> Members:
        bank = members.bank
        return members.replace(bank=bank.in_precision(dtype)) if isinstance(bank, NetworkBank) else members

    if ensemble.pool is None or ensemble.chosen is None:
        return replace(ensemble, members=converted(ensemble.members))
    pool = replace(ensemble.pool, members=converted(ensemble.pool.members))
    return replace(ensemble, members=pool.members.subset(ensemble.chosen), pool=pool)


def rows_within_rounding(model: Deterministic, rows: Rows) -> int:
    """An estimate of the rows on which a member's decision may differ between batches or devices."""
    members = model.members
    if not isinstance(members.bank, NetworkBank) or members.output.kind == "regression":
        return 0

    def scores_of(inputs: Inputs, _: Any) -> Tensor:
        return members.bank(members.project(inputs)).index_select(1, members.source)

    scores = rows.each(scores_of)
    rounding = _LAST_PLACES * torch.finfo(members.bank.dtype).eps * scores.abs().amax((0, 2))
    scores = scores + members.offsets
    margins = scores if members.output.kind == "binary" else scores.topk(2).values.diff() / 2
    return int((margins.abs() < rounding[:, None]).flatten(1).any(1).sum())
