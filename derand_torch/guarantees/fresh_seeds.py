"""Draws that are exchangeable with a model's own, so that its drift has a rank among theirs."""

import math
from collections.abc import Iterator
from itertools import count, islice

import torch
from torch import Tensor

from derand_torch.kernels.deterministic import ByMember
from derand_torch.kernels.hashing import RANGE
from derand_torch.kernels.selectors import Hashed, RandomlyShifted, Selector
from derand_torch.strategies.base import FitData, generator
from derand_torch.strategies.hashing import hashes_of
from derand_torch.strategies.trial import Trial

_ABOVE = 3  # fresh draws at or above the bound. More would steady it, and cost more.
_FEWEST_DRAWS = 128
_MOST_DRAWS = 2048
_WORK = 2**25  # decisions and inequalities that the search for passing draws may evaluate


def fresh_selectors(model: ByMember, data: FitData | None, delta: float) -> list[Selector]:
    """Drawn as the model's own was. `data` is what its strategy saw.

    A strict model is the first draw that passed a test, and so is each of these. How many are found depends
    only on which draws pass, and not on their drift.
    """
    wanted = math.ceil(round(_ABOVE / delta, 6)) - 1
    draws = _draws(model.selector)
    if "redraws" not in model.origin:
        return list(islice(draws, wanted))
    if data is None or model.origin["redraws"]["miss"]:
        return []
    compiled = data.require_compiled("strict")
    trial = Trial(model, compiled, data.rows)
    most = min(_MOST_DRAWS, max(_FEWEST_DRAWS, _WORK // trial.work))
    return list(islice((each for each in islice(draws, most) if trial.violation(each) <= 0), wanted))


def bound_by_rank(fresh: Tensor, delta: float) -> float | None:
    """What one more exchangeable value exceeds with probability at most `delta`; None if too few are known.

    >>> bound_by_rank(torch.arange(1.0, 40), 0.05), bound_by_rank(torch.arange(1.0, 19), 0.05)
    (38.0, None)
    """
    above = math.floor(round(delta * (len(fresh) + 1), 6))
    return fresh.sort().values[-above].item() if above else None


def _draws(selector: Selector) -> Iterator[Selector]:
    """Seeded by the selector's own numbers, so that one unlucky set of draws is not every model's."""
    if isinstance(selector, Hashed):
        random = generator(int(selector.hash_keys[0]), "fresh draws")
        return (hashes_of(selector.clusters)(random) for _ in count())
    if isinstance(selector, RandomlyShifted):
        random = generator(int(selector.shifts[0]), "fresh draws")
        shape = selector.shifts.shape
        return (selector.replace(shifts=torch.randint(RANGE, shape, generator=random)) for _ in count())
    return iter(())
