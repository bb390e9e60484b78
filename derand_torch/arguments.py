"""The range of every numeric setting, declared once for Python and for the configs."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from derand_torch.errors import DerandError


@dataclass(frozen=True)
class Whole:
    low: int
    high: float = math.inf

    def __contains__(self, value: Any) -> bool:
        return isinstance(value, Integral) and self.low <= int(value) <= self.high

    def __str__(self) -> str:
        if math.isinf(self.high):
            return f"a whole number above {self.low - 1}" if self.low else "a whole number of 0 or more"
        return f"a whole number from {self.low:,} to {self.high:,}"


@dataclass(frozen=True)
class Number:
    """Its ends are left out, unless it is said to include one."""

    low: float
    high: float = math.inf
    with_low: bool = False
    with_high: bool = False

    def __contains__(self, value: Any) -> bool:
        if not isinstance(value, Real):
            return False
        on_an_end = (self.with_low and value == self.low) or (self.with_high and value == self.high)
        return on_an_end or self.low < float(value) < self.high

    def __str__(self) -> str:
        start = f"a number of {self.low:g} or more" if self.with_low else f"a number above {self.low:g}"
        if math.isinf(self.high):
            return start
        return f"{start} and {'at most' if self.with_high else 'below'} {self.high:g}"


RANGES: dict[str, Whole | Number] = {
    "batch_size": Whole(1),
    "bins": Whole(2, 100),
    "checkpoint_seconds": Number(0),
    "clusters": Whole(1, 2**16),
    "confidence": Number(0.5, 1, with_low=True),
    "every": Whole(1),
    "keep": Number(0, 1, with_high=True),
    "l2": Number(0, with_low=True),
    "lr": Number(0, with_low=True),
    "max_epochs": Whole(1),
    "max_flips": Number(0, 1, with_low=True, with_high=True),
    "max_rows": Whole(1),
    "max_snapshots": Whole(1),
    "max_steps": Whole(1),
    "min_group": Whole(0),
    "seed": Whole(-(2**31), 2**32),
    "seeds": Whole(1, 10_000),
    "slack": Number(0, with_low=True),
    "step_size": Number(0),
    "tolerance": Number(0, with_low=True),
}


def checked(name: str, value: Any) -> Any:
    """`value` as a plain Python number, if it is in the range of the last part of the dotted `name`.

    >>> checked("trainer.max_steps", 5)
    5
    """
    allowed = RANGES[name.rpartition(".")[2]]
    if value not in allowed:
        raise DerandError(f"{name} must be {allowed}, not {value!r}.")
    return int(value) if isinstance(value, Integral) else float(value)


def optional(name: str, value: Any) -> Any:
    """As `checked`, for a setting that may be None."""
    return None if value is None else checked(name, value)
