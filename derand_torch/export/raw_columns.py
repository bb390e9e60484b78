"""The raw columns that an export takes, and what it makes of their cells."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from derand_torch.conversion.convert import last_at_most
from derand_torch.encoding.features import Buckets, Feature, Levels, OneHot, Ranks, Scalar, values_in
from derand_torch.errors import DerandError
from derand_torch.tables.dates import dates_as_trained
from derand_torch.tables.text import MISSING
from derand_torch.tables.values import TRUTH, Span, parse_booleans, without_words

UNSEEN = 0  # the code of a category that is no level
LARGEST = 1e150  # beyond it, most encodings refuse a number as infinite
DAY = 86_400_000  # milliseconds, to which a date is read


@dataclass(frozen=True)
class Numbers:
    """A column of numbers, of booleans as 1 and 0, or of dates as days since 1970.

    Attributes:
        edges: All values up to the first, or between two, or above the last, are alike to the trees.
        placeholders: Numbers that mean missing, such as -999.
    """

    feature: Scalar | Ranks | Buckets
    edges: np.ndarray
    placeholders: list[float]

    @classmethod
    def of(cls, feature: Scalar | Ranks | Buckets, thresholds: Collection[float], words: list[str]) -> Self:
        """`thresholds` are those on a standardised number, and `words` mean missing."""
        placeholders = _placeholders(feature, words)
        if not isinstance(feature, Scalar):
            return cls(feature, np.array(feature.edges), placeholders)
        with np.errstate(over="ignore"):
            edges = last_at_most(
                lambda values: feature.standardise(values)[0][:, 0].astype(np.float32),
                np.array(sorted(thresholds)),
            )
        return cls(feature, np.unique(edges[np.abs(edges) < LARGEST]), placeholders)

    @property
    def name(self) -> str:
        return self.feature.column

    @property
    def type(self) -> str:
        return self.feature.type

    @property
    def takes_infinity(self) -> bool:
        return isinstance(self.feature, Ranks)

    @property
    def span(self) -> Span:
        """Where the values of training lie."""
        feature = self.feature
        return (
            (feature.edges[0], feature.edges[-1])
            if isinstance(feature, Buckets)
            else (feature.low, feature.high)
        )

    def values(self, cells: pd.Series) -> np.ndarray:
        """The cells as the model reads them, however a file spells them."""
        feature = self.feature
        if isinstance(feature, Scalar):
            return values_in(cells, feature.type, self.span, feature.day_first, feature.mark)
        return values_in(cells, feature.type, self.span)

    @cached_property
    def encoded(self) -> np.ndarray:
        """The features of a missing value, of each edge, and of what is above them all."""
        top = np.inf if self.takes_infinity else LARGEST
        feature = self.feature if isinstance(self.feature, Buckets) else replace(self.feature, type="number")
        return feature.encode(pd.Series([np.nan, *self.edges, top], name=self.name))[0].astype(np.float32)

    def rules(self) -> str:
        is_mean = isinstance(self.feature, Scalar) and not self.feature.flagged
        rules = "Missing is read as the training mean." if is_mean else "Missing is a value of its own."
        if self.placeholders:
            shown = [_shown(number, self.type) for number in self.placeholders]
            rules += f" These are missing too: {', '.join(shown)}."
        return rules


@dataclass(frozen=True)
class Categories:
    """A column whose cells have codes: 1 and up for its levels and for missing, or else `UNSEEN`.

    Attributes:
        spellings: The texts, numbers and booleans that have a code. The levels come first.
        encoded: The features of each code.
        is_closed: Whether the model refuses an unseen value. An export cannot, so it reads one as missing.
    """

    type: ClassVar[str] = "category"
    name: str
    levels: list[str | None]
    spellings: list[tuple[Any, int]]
    missing: int
    encoded: np.ndarray
    is_closed: bool

    @classmethod
    def of(cls, feature: OneHot, words: list[str]) -> Self:
        """The model's own encoding is asked about each likely spelling. `words` mean missing."""
        named = [level for level in feature.levels if level is not None]
        cells = _spellings([*named, *words, *MISSING, "NaN", "NaT"])
        *codes, missing = _codes(feature, [*cells, np.nan], words)
        spellings = [(cell, code) for cell, code in zip(cells, codes, strict=True) if code != UNSEEN]
        encoded = np.eye(len(feature.names) + 1, dtype=np.float32)[:, 1:]
        if is_closed := isinstance(feature, Levels) and feature.closed:
            encoded[UNSEEN] = encoded[missing]
        return cls(feature.column, feature.levels, spellings, missing, encoded, is_closed)

    @classmethod
    def of_yes_and_no(cls, feature: Scalar, words: list[str]) -> Self:
        """Such a column is a boolean to the model, but text to the user."""
        cells = _spellings(["yes", "no", *TRUTH])
        truth, _ = parse_booleans(without_words(pd.Series(cells, dtype=object), words))
        spellings = [(cell, int(each) + 1) for cell, each in zip(cells, truth, strict=True) if each >= 0]
        encoded, _ = feature.standardise(np.array([np.nan, 0, 1]))
        return cls(feature.column, ["no", "yes"], spellings, UNSEEN, encoded.astype(np.float32), True)

    @property
    def texts(self) -> dict[str, int]:
        """The codes for a runtime that gets each cell as text, where 1 may arrive as `1.0`."""
        texts = {cell: code for cell, code in self.spellings if isinstance(cell, str)}
        for cell, code in self.spellings:
            if isinstance(cell, bool):
                texts |= {text: texts.get(text, code) for text in (str(cell), str(cell).lower())}
            elif not isinstance(cell, str):
                texts |= {text: texts.get(text, code) for text in (str(cell), str(float(cell)))}
                texts |= {text: texts.get(text, self.missing) for text in ("NaN", "nan")}
        return texts

    def keeping(self, codes: Collection[int]) -> Self:
        """With the levels, and the other spellings of these codes alone."""
        levels = set(self.levels)
        is_kept = [
            code in codes or cell in levels or not isinstance(cell, str) for cell, code in self.spellings
        ]
        return replace(
            self, spellings=[pair for pair, kept in zip(self.spellings, is_kept, strict=True) if kept]
        )


Column = Numbers | Categories


def column_of(feature: Feature, thresholds: Collection[float], words: list[str]) -> Column:
    if isinstance(feature, OneHot):
        return Categories.of(feature, words)
    if isinstance(feature, Scalar) and feature.words:
        return Categories.of_yes_and_no(feature, words)
    if isinstance(feature, Scalar | Ranks | Buckets):
        return Numbers.of(feature, thresholds, words)
    raise DerandError(
        f"Column {feature.column!r} is a text that a language model embeds, and no export over raw columns "
        "holds that model. Use --onnx without --raw, which takes encoded rows, or serve the saved model."
    )


def as_days(dates: pd.Series) -> pd.Series:
    return (dates - pd.Timestamp(0).as_unit("ms")) / pd.Timedelta(days=1).as_unit("ms")


def as_dates(days: np.ndarray) -> np.ndarray:
    """To the nearest millisecond."""
    return np.round(days * DAY).astype("datetime64[ms]")


def _codes(feature: OneHot, cells: list[Any], words: list[str]) -> list[int]:
    column = pd.Series(cells, dtype=object, name=feature.column)
    lenient = replace(feature, closed=False) if isinstance(feature, Levels) else feature
    one_hot, is_unseen = lenient.encode(without_words(column, words) if words else column)
    return np.where(is_unseen, UNSEEN, one_hot.argmax(1) + 1).tolist()


def _spellings(texts: list[str]) -> list[Any]:
    """The texts, and then what else a table may hold in their place."""
    cases = [other for text in texts for other in (text.title(), text.lower(), text.upper())]
    padded = [other for text in texts for other in (f" {text}", f"{text} ")]
    typed = [value for text in texts for value in _typed(text)]
    return list(dict.fromkeys([*texts, *cases, *padded, *typed]))


def _typed(text: str) -> list[Any]:
    """What a column of another type holds in place of this text."""
    if (truth := {"true": True, "false": False}.get(text.lower())) is not None:
        return [truth]
    for kind in (int, float):
        with suppress(ValueError):
            number = kind(text)
            return [number] if abs(number) < 2**63 else []
    return []


def _placeholders(feature: Scalar | Ranks | Buckets, words: list[str]) -> list[float]:
    if not words:
        return []
    if isinstance(feature, Scalar) and feature.type == "date":
        span = (feature.low, feature.high)
        days, _ = dates_as_trained(pd.Series(words), span, feature.day_first, bool(feature.mark))
        return np.unique(days[~np.isnan(days)]).tolist()
    numbers = pd.to_numeric(pd.Series(words), errors="coerce").dropna().astype(float)
    return np.unique(numbers[without_words(numbers, words).isna()]).tolist()


def _shown(number: float, type: str) -> str:
    return str(as_dates(np.array(number)).astype("datetime64[D]")) if type == "date" else f"{number:.15g}"
