"""The raw columns that an export takes, and what it makes of their cells.

A column has one encoding, or several once a retrain has kept the previous model's too.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from derand_torch.conversion.convert import last_at_most
from derand_torch.encoding.features import Buckets, Feature, Levels, OneHot, Ranks, Scalar, Text, values_in
from derand_torch.errors import DerandError
from derand_torch.tables.dates import dates_as_trained
from derand_torch.tables.missing_words import without_words
from derand_torch.tables.text import MISSING
from derand_torch.tables.values import TRUTH, Span, parse_booleans

UNSEEN = 0  # the code of a category that is no level
NEVER_SEEN = "a value that training never saw"
LARGEST = 1e150  # beyond it, most encodings refuse a number as infinite
DAY = 86_400_000  # milliseconds, to which a date is read

_OfNumbers = Scalar | Ranks | Buckets


@dataclass(frozen=True)
class Numbers:
    """A column of numbers, of booleans as 1 and 0, or of dates as days since 1970.

    Attributes:
        edges: All values up to the first, or between two, or above the last, are alike to the trees.
        placeholders: Numbers that mean missing, such as -999.
    """

    features: list[_OfNumbers]
    edges: np.ndarray
    placeholders: list[float]

    @classmethod
    def of(
        cls, features: list[_OfNumbers], thresholds: Sequence[Collection[float]], words: list[str]
    ) -> Self:
        """`thresholds` are those on each standardised number, and `words` mean missing."""
        edges = np.unique(np.concatenate(list(map(_edges, features, thresholds))))
        return cls(features, edges, _placeholders(features[0], words))

    @property
    def name(self) -> str:
        return self.features[0].column

    @property
    def type(self) -> str:
        return self.features[0].type

    @property
    def takes_infinity(self) -> bool:
        return all(isinstance(feature, Ranks) for feature in self.features)

    @property
    def span(self) -> Span:
        """Where the values of training lie."""
        if isinstance(feature := self.features[0], Buckets):
            return feature.edges[0], feature.edges[-1]
        return feature.low, feature.high

    def values(self, cells: pd.Series) -> np.ndarray:
        """The cells as the model reads them, however a file spells them."""
        if isinstance(feature := self.features[0], Scalar):
            return values_in(cells, self.type, self.span, feature.day_first, feature.mark)
        return values_in(cells, self.type, self.span)

    @cached_property
    def encoded(self) -> np.ndarray:
        """The features of a missing value, of each edge, and of what is above them all."""
        top = np.inf if self.takes_infinity else LARGEST
        examples = pd.Series([np.nan, *self.edges, top], name=self.name).clip(-top, top)
        plain = [
            each if isinstance(each, Buckets) else replace(each, type="number") for each in self.features
        ]
        return np.hstack([feature.encode(examples)[0] for feature in plain]).astype(np.float32)

    def rules(self) -> str:
        is_mean = all(isinstance(feature, Scalar) and not feature.flagged for feature in self.features)
        rules = "Missing is read as the training mean." if is_mean else "Missing is a value of its own."
        if self.placeholders:
            shown = [_shown(number, self.type) for number in self.placeholders]
            rules += f" These are missing too: {', '.join(shown)}."
        # The unit, which a file may have hidden: training reads 12% as 0.12.
        if self.type == "number" and not isinstance(self.features[0], Buckets):
            rules += f" Training had {self.span[0]:.6g} to {self.span[1]:.6g}."
        return rules


@dataclass(frozen=True)
class Categories:
    """A column whose cells share a code if they have the same features. `UNSEEN` is one such code.

    A boolean that was spelled as yes and no is one too, since the user holds it as text.

    Attributes:
        spellings: The texts, numbers and booleans that are known, with their codes. The levels come first.
        missing: The code of NaN.
        none: That of Python's `None`, which scikit-learn's encoders take for a value like any other.
        encoded: The features of each code.
        is_closed: Whether the model refuses an unseen value. An export cannot, so it reads one as missing.
    """

    type: ClassVar[str] = "category"
    name: str
    levels: list[str]
    spellings: list[tuple[Any, int]]
    missing: int
    none: int
    encoded: np.ndarray
    is_closed: bool

    @classmethod
    def of(cls, features: list[OneHot | Scalar], words: list[str]) -> Self:
        """The model's own encodings are asked about each likely spelling. `words` mean missing."""
        name = features[0].column
        named = [feature.levels if isinstance(feature, OneHot) else ["yes", "no"] for feature in features]
        levels = list(dict.fromkeys(level for own in named for level in own if level is not None))
        truths = TRUTH if any(isinstance(feature, Scalar) for feature in features) else ()
        cells = _spellings([*levels, *truths, *words, *MISSING, "NaN", "NaT"])
        examples = pd.Series([NEVER_SEEN, *cells, None, np.nan], dtype=object, name=name)
        examples = without_words(examples, words) if words else examples

        blocks, refusals = zip(*(_leniently(feature, examples) for feature in features), strict=True)
        encoded = np.hstack(blocks).astype(np.float32)
        codes = pd.factorize(np.array([row.tobytes() for row in encoded], object))[0]
        is_closed, *are_refused = np.any(refusals, axis=0).tolist()
        _, *own, none, missing = codes.tolist()
        pairs = zip(cells, own, are_refused, strict=False)
        spellings = [(cell, code) for cell, code, is_refused in pairs if code != UNSEEN and not is_refused]
        firsts = np.unique(codes, return_index=True)[1]
        return cls(name, levels, spellings, missing, none, encoded[firsts], is_closed)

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
        kept = [
            (cell, code)
            for cell, code in self.spellings
            if code in codes or cell in levels or not isinstance(cell, str)
        ]
        return replace(self, spellings=kept)


Column = Numbers | Categories


def column_of(features: list[Any], thresholds: Sequence[Collection[float]], words: list[str]) -> Column:
    """From the encodings of one column."""
    name = features[0].column
    if any(isinstance(feature, Text) for feature in features):
        raise DerandError(
            f"Column {name!r} is a text that a language model embeds, and no export over raw columns holds "
            "that model. Use --onnx without --raw, which takes encoded rows, or serve the saved model."
        )
    if all(map(_takes_text, features)):
        return Categories.of(features, words)
    if len(types := {feature.type for feature in features}) == 1 or types == {"number", "boolean"}:
        return Numbers.of(features, thresholds, words)
    raise DerandError(
        f"Column {name!r} is read as {' and as '.join(sorted(types))}, by this model and its previous one, "
        "and an export takes one type. Retrain from the last model that read it in one type, and keep that "
        "type; or train without a previous model."
    )


def as_days(dates: pd.Series) -> pd.Series:
    return (dates - pd.Timestamp(0).as_unit("ms")) / pd.Timedelta(days=1).as_unit("ms")


def as_dates(days: np.ndarray) -> np.ndarray:
    """To the nearest millisecond."""
    return np.round(days * DAY).astype("datetime64[ms]")


def _takes_text(feature: Feature) -> bool:
    return isinstance(feature, OneHot) or (isinstance(feature, Scalar) and feature.words)


def _edges(feature: _OfNumbers, thresholds: Collection[float]) -> np.ndarray:
    if not isinstance(feature, Scalar):
        return np.array(feature.edges)
    with np.errstate(over="ignore"):
        edges = last_at_most(
            lambda values: feature.standardise(values)[0][:, 0].astype(np.float32),
            np.array(sorted(thresholds)),
        )
    return edges[np.abs(edges) < LARGEST]


def _leniently(feature: OneHot | Scalar, cells: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """The features, and which cells the model would refuse. Those get the features of a missing value."""
    if isinstance(feature, Scalar):
        truth, is_refused = parse_booleans(cells)
        return feature.standardise(truth)[0], is_refused
    if not (isinstance(feature, Levels) and feature.closed):
        return feature.encode(cells)[0], np.zeros(len(cells), bool)
    one_hot, is_refused = replace(feature, closed=False).encode(cells)
    one_hot[is_refused, -1] = True
    return one_hot, is_refused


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


def _placeholders(feature: _OfNumbers, words: list[str]) -> list[float]:
    if not words:
        return []
    if not isinstance(feature, Buckets) and feature.type == "date":
        spelling = (feature.day_first, bool(feature.mark)) if isinstance(feature, Scalar) else (None, False)
        days, _ = dates_as_trained(pd.Series(words), (feature.low, feature.high), *spelling)
        return np.unique(days[~np.isnan(days)]).tolist()
    numbers = pd.to_numeric(pd.Series(words), errors="coerce").dropna().astype(float)
    return np.unique(numbers[without_words(numbers, words).isna()]).tolist()


def _shown(number: float, type: str) -> str:
    return str(as_dates(np.array(number)).astype("datetime64[D]")) if type == "date" else f"{number:.15g}"
