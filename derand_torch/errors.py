"""What the package raises and warns when the cause is in the user's hands."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class DerandError(ValueError):
    """A mistake in the data, the constraints or the settings. The message names the fix."""


class DerandWarning(UserWarning):
    """A result that is valid but probably not what the user wanted."""


def nearest(name: object, valid: Iterable[object]) -> str:
    """A sentence that offers the valid name closest to a wrong one.

    >>> nearest("varbim", ["hashing", "varbin"])
    "Did you mean 'varbin'?"
    >>> nearest("x", ["hashing", "varbin"])
    "Choose from 'hashing', 'varbin'."
    """
    names = {str(option).casefold(): str(option) for option in valid}
    if close := get_close_matches(str(name).casefold(), names, n=1):
        return f"Did you mean {names[close[0]]!r}?"
    shown = ", ".join(repr(option) for option in list(names.values())[:12])
    return f"Choose from {shown}{', ...' if len(names) > 12 else '.'}" if names else ""


@contextmanager
def or_warning(consequence: str) -> Iterator[None]:
    """For what nobody asked for outright, whose failure must not cost the user a training or a test."""
    try:
        yield
    except Exception as error:
        warnings.warn(f"{consequence} ({type(error).__name__}: {error}).", DerandWarning, stacklevel=3)
