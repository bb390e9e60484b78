"""Matches the values that rates name with the numbers that the rows hold."""

from collections.abc import Mapping, Sequence

from derand_torch.errors import DerandError, nearest
from derand_torch.rates.expressions import Value, spell

MAX_GROUPS = 256
MISSING_LEVEL = "missing"  # the group of rows whose own is blank
_TRUTH = {"false": 0, "true": 1}

Levels = Mapping[str, Sequence[str]]


def code_of(levels: Levels, name: str, value: Value) -> int:
    """The number that stands for a value of the column `name`: by name, if its values have names.

    >>> code_of({"sex": ["Female", "Male"]}, "sex", "male"), code_of({"age": ["30", "1"]}, "age", 30)
    (1, 0)
    """
    names = levels.get(name)
    text = value if isinstance(value, str) else spell(value)
    folded = text.strip().casefold()
    if names is None:
        number = _TRUTH.get(folded, value)
        if isinstance(number, str) or number != int(number):
            raise DerandError(
                f"{name}={value!r} needs the column's names: Problem(levels={{{name!r}: [...]}})."
            )
        return int(number)
    if text in names:
        return names.index(text)
    for code, known in enumerate(names):
        if _TRUTH.get(folded, folded) in (known.casefold(), _number(known)):
            return code
    numbered = any(_number(known) is not None or known[:1].isdigit() for known in names)
    if isinstance(value, int) and 0 <= value < len(names) and not numbered:
        return value
    if not isinstance(value, str) and value in (numbers := [_number(known) for known in names]):
        return numbers.index(value)
    raise DerandError(f"{name!r} has no value {value!r}. {nearest(value, names)}")


def blank_groups(names: Sequence[str]) -> list[int]:
    """The groups whose rows lack a value, in any of the columns that form them."""
    return [code for code, name in enumerate(names) if MISSING_LEVEL in name.split(" & ")]


def _number(name: str) -> float | None:
    """The number that a name spells, where True is 1."""
    try:
        return float(_TRUTH.get(name.casefold(), name))
    except ValueError:
        return None
