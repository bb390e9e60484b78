"""Encodings of one raw column. Each works cell by cell, so a row's features never depend on its batch."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
import pandas as pd

from derand_torch.encoding.embedding import MODEL, embed
from derand_torch.errors import DerandError
from derand_torch.tables.dates import USUAL_SPAN, date_order, dates_as_trained, has_dots
from derand_torch.tables.options import spelling_of
from derand_torch.tables.text import MISSING, as_text, cell, distinct, fold, is_mixed, matches
from derand_torch.tables.values import (
    Parsed,
    Span,
    finite,
    look_up,
    mark_to_save,
    numbers_as_trained,
    numbers_in,
    parse_booleans,
    parse_numbers,
    regrouped,
    to_levels,
)

MAX_LEVELS = 1_000
FAR = 3  # a value is far from the range of training beyond so many of its widths

Encoded = tuple[np.ndarray, np.ndarray]  # features [rows, width]; which cells training has not prepared for


@dataclass
class Scalar:
    """A number, boolean or date, standardised. A missing value is the mean, flagged if training had any."""

    column: str
    type: str
    mean: float = 0.0
    scale: float = 1.0
    low: float = 0.0
    high: float = 0.0
    flagged: bool = False
    single: bool = False  # round to float32 first, so that every way of storing a value encodes alike
    day_first: bool | None = None
    mark: str | None = None  # the decimal mark of training, or a point for dates such as 12.31.2024
    words: bool = field(default=False, compare=False)  # a boolean was yes and no, so exports take text

    @classmethod
    def fit(cls, column: pd.Series, type: str = "number") -> Self:
        self = cls(str(column.name), type)
        if type == "date":
            self.day_first = date_order(column)
            self.mark = "." if self.day_first is False and has_dots(column) else None
            parsed = dates_as_trained(column, USUAL_SPAN, self.day_first, bool(self.mark))
        else:
            self.mark = mark_to_save(column)
            parsed = _or_booleans(column, type, parse_numbers(column))
            self.words = type == "boolean" and bool(matches(distinct(column)[1], "(?i:yes|no|[yntf])").any())
        values = finite(column, parsed, type)
        present = np.sort(values[~np.isnan(values)])  # sums round by their order
        self.flagged = len(present) < len(values)
        if len(present):
            self.single = bool(
                np.abs(present).max() < min(1e4 * present.std(), 1e30) and present.std() > 1e-30
            )
            present = self._round(present)
            self.low = float(present.min())
            self.high = float(present.max())
            self.mean = float(present.mean())
            self.scale = (float(present.std()) if self.low < self.high else 0.0) or 1.0
        return self

    @property
    def names(self) -> list[str]:
        return [self.column, f"{self.column} is missing"][: 1 + self.flagged]

    def describe(self) -> str:
        ends = [f"{end:.6g}" for end in (self.low, self.high)]
        if self.type == "date":
            ends = [str(np.datetime64(int(end), "D")) for end in (self.low, self.high)]
        span = "" if self.type == "boolean" else f" from {ends[0]} to {ends[1]}"
        order = {None: "", True: ", day first", False: ", month first"}[self.day_first]
        return f"{self.type}{span}{order}{', some missing' if self.flagged else ''}"

    def far(self, encoded: np.ndarray) -> np.ndarray:
        """Which rows lie so far outside the range of training that their unit may be another."""
        values = encoded[:, 0] * self.scale + self.mean
        margin = FAR * ((self.high - self.low) or max(abs(self.high), 1))
        return (values < self.low - margin) | (values > self.high + margin)

    def encode(self, column: pd.Series) -> Encoded:
        parsed = _as_trained(column, self.type, (self.low, self.high), self.day_first, self.mark)
        return self.standardise(finite(column, parsed, self.type))

    def standardise(self, values: np.ndarray) -> Encoded:
        values = self._round(values)
        missing = np.isnan(values)
        scores = np.where(missing, 0.0, standard_scores(values, self.mean, self.scale))
        if self.flagged:
            return np.column_stack([scores, missing]), np.zeros_like(missing)
        return scores[:, None], missing

    def _round(self, values: np.ndarray) -> np.ndarray:
        return rounded_to_float32(values) if self.single else values


@dataclass
class OneHot:
    """A feature for each level. Subclasses say which cells are the same level, and which are missing."""

    type: ClassVar[str] = "category"
    column: str
    levels: list

    @cached_property
    def names(self) -> list[str]:
        raise NotImplementedError

    def encode(self, column: pd.Series) -> Encoded:
        codes = self._read(column)
        return codes[:, None] == np.arange(len(self.names)), codes < 0

    @cached_property
    def known_codes(self) -> dict[str | None, int]:
        """The code of a cell that is spelled as a level, or is missing. No other cell has a say in it."""
        *codes, missing = self._read(pd.Series([*self.levels, np.nan], dtype=object)).tolist()
        # Where `None` is a level, its type tells what a missing cell means, so there is no one code.
        return dict(zip(self.levels, codes, strict=True)) | {None: -1 if None in self.levels else missing}

    def _read(self, column: pd.Series) -> np.ndarray:
        """Each row's place in `names`, or -1."""
        raise NotImplementedError


@dataclass
class Category(OneHot):
    """One-hot levels, with one for missing values if training had any. Any other value is all zeros."""

    flagged: bool

    @classmethod
    def fit(cls, column: pd.Series, min_count: int = 1) -> Self:
        levels = to_levels(column)
        counts = levels.value_counts()
        kept = list(counts.index[counts >= min_count])
        if len(kept) > MAX_LEVELS:
            raise DerandError(
                f"Column {column.name!r} has {len(kept):,} categories and the limit is {MAX_LEVELS:,}. "
                "Merge them into fewer, or list the column in dataset.drop."
            )
        return cls(str(column.name), kept, bool(levels.isna().any()))

    @cached_property
    def names(self) -> list[str]:
        missing = [f"{self.column} is missing"] * self.flagged
        return [f"{self.column}={level}" for level in self.levels] + missing

    def describe(self) -> str:
        return f"category with {len(self.levels)} levels{', some missing' if self.flagged else ''}"

    def _read(self, column: pd.Series) -> np.ndarray:
        known = {fold(level): code for code, level in enumerate(self.levels)}
        return look_up(column, known, missing=len(self.levels) if self.flagged else -1, same=_by_value)


@dataclass
class Buckets:
    """A number by the interval (a, b] it lies in: one-hot, or cumulative with a flag for each edge passed."""

    type: ClassVar[str] = "number"
    column: str
    edges: list[float]
    cumulative: bool = False

    @classmethod
    def fit(
        cls,
        column: pd.Series,
        edges: Sequence[float] = (),
        percentiles: Sequence[float] = (),
        cumulative: bool = False,
    ) -> Self:
        if percentiles:
            edges = np.nanpercentile(finite(column, parse_numbers(column), "number"), percentiles).tolist()
        return cls(str(column.name), sorted(set(map(float, edges))), cumulative)

    @cached_property
    def names(self) -> list[str]:
        above = [f"{self.column}>{edge:g}" for edge in self.edges]
        if self.cumulative:
            return above
        lows = ["", *(f"{edge:g}<" for edge in self.edges[:-1])]
        intervals = [f"{low}{self.column}<={high:g}" for low, high in zip(lows, self.edges, strict=True)]
        return intervals + above[-1:]

    def describe(self) -> str:
        return f"number cut at {', '.join(f'{edge:g}' for edge in self.edges)}"

    def encode(self, column: pd.Series) -> Encoded:
        values = numbers_in(column, (self.edges[0], np.inf))
        missing = np.isnan(values)
        bucket = np.where(missing, -1, np.searchsorted(self.edges, values))[:, None]
        positions = np.arange(len(self.names))
        return bucket > positions if self.cumulative else bucket == positions, missing


@dataclass
class Text:
    """A standardised sentence embedding."""

    type: ClassVar[str] = "text"
    column: str
    mean: list[float]
    scale: list[float]

    @classmethod
    def fit(cls, column: pd.Series) -> Self:
        vectors = cls._embed(column).astype(np.float64)
        return cls(str(column.name), vectors.mean(0).tolist(), vectors.std(0).clip(min=1e-3).tolist())

    @property
    def names(self) -> list[str]:
        return [f"{self.column}[{index}]" for index in range(len(self.mean))]

    def describe(self) -> str:
        return f"text, embedded with {MODEL}"

    def encode(self, column: pd.Series) -> Encoded:
        vectors = self._embed(column) if len(column) else np.empty((0, len(self.mean)))
        return (vectors - np.array(self.mean)) / np.array(self.scale), np.zeros(len(column), bool)

    @staticmethod
    def _embed(column: pd.Series) -> np.ndarray:
        texts = ["" if pd.isna(text) else " ".join(str(text).split()) for text in column]
        return embed(["" if text.lower() in MISSING else text for text in texts])


@dataclass
class Levels(OneHot):
    """One-hot values of a typed column, then a flag for a missing one. Any other value is all zeros.

    Unlike a `Category`, it keeps `a` and `A` apart and can have a level `NA`, as other libraries' models do.
    If it is `exact`, no other spelling finds a level, and Python's `None` can be a level of its own.
    If it is `closed`, any other value is an error.
    """

    exact: bool = False
    closed: bool = False

    @cached_property
    def names(self) -> list[str]:
        return [*(f"{self.column}={level}" for level in self.levels), f"{self.column} is missing"]

    def describe(self) -> str:
        return f"category with {len(self.levels)} levels"

    def _read(self, column: pd.Series) -> np.ndarray:
        missing = len(self.levels)
        known = {level: code for code, level in enumerate(self.levels) if level is not None}
        rows, cells = pd.factorize(column.map(as_text, na_action="ignore") if is_mixed(column) else column)
        texts = pd.Series(list(map(as_text, cells)), dtype=object, name=self.column)
        codes = np.array([known.get(text, -1) for text in texts], np.int64)
        if (other := codes < 0).any():
            texts.attrs = column.attrs
            codes[other] = self._respelled(texts[other], known)
        codes = np.append(codes, missing)[rows]
        if None in self.levels and column.dtype == object:
            codes[[each is None for each in column]] = self.levels.index(None)
        if self.closed and (unseen := codes < 0).any():
            raise DerandError(
                f"{cell(column, unseen)}, which the estimator was not fitted on and has no answer for. "
                "Correct it or leave it empty."
            )
        return codes

    def _respelled(self, texts: pd.Series, known: dict[str, int]) -> np.ndarray:
        """The codes of texts that are no level as they stand."""
        missing = len(self.levels)
        if not self.exact:
            return look_up(texts, regrouped(known, fold), missing, same=_by_value)
        if spelling_of(texts).separator is None:
            return np.where(texts == "", missing, -1)
        # A file has only words for a missing value, and its cells come without the spaces around them.
        trimmed = regrouped(known, str.strip)
        return np.array([trimmed.get(text, missing if text.lower() in MISSING else -1) for text in texts])


@dataclass
class Ranks:
    """A number, boolean or date by its place among `edges`, so that no rounding moves it across one.

    Its code is 0 if it is missing, and else one more than the number of edges below it.
    """

    column: str
    type: str
    edges: list[float]
    low: float
    high: float

    @property
    def step(self) -> float:
        """What a code counts in: a power of two that gives about the range of a standardised number."""
        return 4 / 2 ** (len(self.edges) + 1).bit_length()

    @property
    def names(self) -> list[str]:
        return [self.column]

    def describe(self) -> str:
        return f"{self.type} ranked among {len(self.edges):,} edges"

    def encode(self, column: pd.Series) -> Encoded:
        values = values_in(column, self.type, (self.low, self.high))
        codes = np.where(np.isnan(values), 0, np.searchsorted(self.edges, values) + 1)
        return codes[:, None] * self.step, np.zeros(len(column), bool)


def standard_scores(values: np.ndarray, mean: float | np.ndarray, scale: float | np.ndarray) -> np.ndarray:
    return ((values - mean) / scale).clip(-1e6, 1e6) + 0.0  # no -0.0


def rounded_to_float32(values: np.ndarray) -> np.ndarray:
    return values.clip(-1e38, 1e38).astype(np.float32).astype(np.float64)


def values_in(
    column: pd.Series,
    type: str,
    span: Span | None = None,
    day_first: bool | None = None,
    mark: str | None = None,
) -> np.ndarray:
    """As float64, with NaN where missing. They may be infinite."""
    values, unreadable = _as_trained(column, type, span, day_first, mark)
    finite(column, (np.zeros(len(column)), unreadable), type)
    return values


def _as_trained(
    column: pd.Series, type: str, span: Span | None, day_first: bool | None = None, mark: str | None = None
) -> Parsed:
    if type == "date":
        return dates_as_trained(column, span or USUAL_SPAN, day_first, dotted=bool(mark))
    return _or_booleans(column, type, numbers_as_trained(column, span, mark))


def _or_booleans(column: pd.Series, type: str, numbers: Parsed) -> Parsed:
    values, unreadable = numbers
    if type != "boolean" or not unreadable.any():
        return numbers
    truth, not_boolean = parse_booleans(column)
    return np.where(unreadable, truth, values), unreadable & not_boolean


def _by_value(text: str) -> str:
    """The same for a level in any of its types: `true` and `1`, or 0.1 in float32 and in float64."""
    if re.fullmatch(r"-?[0-9]{1,6}\.[0-9]+", text):
        return str(np.float32(text))
    return {"true": "1", "false": "0"}.get(text, text)


Feature = Scalar | Category | Buckets | Text | Levels | Ranks
ENCODINGS = {encoding.__name__: encoding for encoding in (Scalar, Category, Buckets, Text, Levels, Ranks)}
