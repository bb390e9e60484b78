"""Expands a rate expression into linear forms, of which it is the largest."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import permutations, product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from derand_torch.errors import DerandError
from derand_torch.rates.expressions import Abs, Basic, Gap, Rate, Sum, Value, restricted

ONE = -1  # the term that is always one
MAX_FORMS = 400_000
_MAX_WEIGHTS = 2_000_000
_FEWEST_IN_SPREAD = 6  # groups. With fewer, going through the pairs is as quick

LinearForm = tuple[dict[int, float], float]  # weights by the index of a rate, and a constant


class Expander:
    """Numbers the basic rates that it meets, in `index`."""

    def __init__(self, groups: Mapping[str, Sequence[Value]], classes: Sequence[Value]) -> None:
        self.groups = groups
        self.classes = classes
        self.index: dict[Basic, int] = {}

    def number(self, rate: Basic) -> int:
        return self.index.setdefault(rate, len(self.index))

    def check_size(self, rates: Iterable[Rate]) -> None:
        """Refuse before expanding: each abs() in a sum doubles its forms."""
        sizes = [(self._size(rate), 1 + sum(1 for _ in rate.leaves())) for rate in rates]
        forms = sum(size for size, _ in sizes)
        widest = max((width for _, width in sizes[1:]), default=1)
        if forms > MAX_FORMS or max(forms * widest, math.prod(sizes[0])) > _MAX_WEIGHTS:
            raise DerandError(
                f"The problem expands to more than {MAX_FORMS:,} inequalities or {_MAX_WEIGHTS:,} terms. "
                "Use fewer groups, or fewer abs() in one sum."
            )

    def expand(self, rate: Rate, weight: float = 1.0) -> list[LinearForm]:
        if isinstance(rate, Basic):
            return [({self.number(rate): weight}, 0.0)]
        if isinstance(rate, Sum):
            return self._sum(rate, weight)
        if not isinstance(rate, Abs | Gap):
            raise DerandError(f"{rate} can be the whole objective, but not part of a formula or constraint.")
        if weight < 0:
            raise DerandError(f"{rate} can be bounded from above or minimised, but not pushed up.")
        if isinstance(rate, Abs):
            return self.expand(rate.inner, weight) + self.expand(rate.inner, -weight)
        return self._gap(rate, weight)

    def bounded_gap(self, excess: Rate) -> "LinearForms | None":
        """If `excess` is one gap less its bound, the forms that `expand` gives, without a loop over pairs."""
        whole = Sum.of(excess)
        if len(whole.terms) != 1:
            return None
        ((weight, gap),) = whole.terms
        if not isinstance(gap, Gap) or weight <= 0 or gap.rate.definition.ratio:
            return None
        pairs = torch.cat([torch.tensor(rates)[ordered_pairs(len(rates))] for rates in self._compared(gap)])
        weights = torch.tensor([weight * gap.factor, -weight, whole.constant], dtype=torch.float64)
        return LinearForms(pad(pairs, (0, 1), value=ONE), weights.repeat(len(pairs), 1))

    def _size(self, rate: Rate) -> int:
        if isinstance(rate, Sum):
            return math.prod(self._size(term) for _, term in rate.terms)
        if isinstance(rate, Gap):
            return len(self._labels(rate.rate)) * math.perm(len(self.groups[rate.by]), 2)
        return 2 * self._size(rate.inner) if isinstance(rate, Abs) else 1

    def _labels(self, rate: Basic) -> Sequence[Value | None]:
        """The classes that a gap in `rate` covers."""
        every_class = rate.definition.per_class and rate.label is None and len(self.classes) > 2
        return self.classes if every_class else [rate.label]

    def _sum(self, rate: Sum, weight: float) -> list[LinearForm]:
        forms: list[LinearForm] = [({}, weight * rate.constant)]
        for factor, term in rate.terms:
            options = self.expand(term, weight * factor)
            forms = [
                (a | {i: a.get(i, 0.0) + w for i, w in b.items()}, p + q)
                for (a, p), (b, q) in product(forms, options)
            ]
        return forms

    def _gap(self, gap: Gap, weight: float) -> list[LinearForm]:
        pairs = (pair for rates in self._compared(gap) for pair in permutations(rates, 2))
        return [({a: weight * gap.factor, b: -weight}, 0.0) for a, b in pairs]

    def _compared(self, gap: Gap) -> list[list[int]]:
        """For each class that the gap covers, the numbers of the groups' rates."""
        groups = self.groups[gap.by]
        if len(groups) < 2:
            raise DerandError(f"{gap} compares groups, but the column {gap.by!r} holds only one.")
        return [
            [self.number(restricted(replace(gap.rate, label=label), {gap.by: group})) for group in groups]
            for label in self._labels(gap.rate)
        ]


class Spread(NamedTuple):
    """A gap's forms, one for each ordered pair of G groups. Their largest is max(`high`) + max(`low`)."""

    forms: slice
    high: "LinearForms"  # [G]: a pair's first rate, with all that the pairs share
    low: "LinearForms"  # [G]: its second rate, whose weight is negative

    def largest(self, terms: Tensor) -> Tensor:
        """Over the pairs whose rates are both known; NaN if there is none."""
        high = self.high(terms)
        return torch.where((~high.isnan()).sum(-1) > 1, largest(high) + largest(self.low(terms)), torch.nan)

    def squared_excess(self, terms: Tensor) -> Tensor:
        """The sum of squares of the forms that are above zero, from running sums over the sorted `low`."""
        high = self.high(terms)
        low = self.low(terms)
        with_itself = (high + low).nan_to_num(0.0).clamp(min=0).square()
        low = low.nan_to_num(-torch.inf, neginf=-torch.inf).sort(descending=True).values
        partners = torch.searchsorted(-low, high.nan_to_num(-torch.inf, neginf=-torch.inf))
        sums, squares = (pad(each.cumsum(-1), (1, 0)).gather(-1, partners) for each in (low, low.square()))
        return (partners * high.square() + 2 * high * sums + squares - with_itself).nansum(-1).clamp(min=0)


def largest(values: Tensor) -> Tensor:
    """Along the last axis, of those that are not NaN."""
    most = values.nan_to_num(-torch.inf, torch.inf, -torch.inf).amax(-1)
    return most.nan_to_num(posinf=torch.nan, neginf=torch.nan)


def ordered_pairs(count: int) -> Tensor:
    """`[pairs, 2]`, in the order of `itertools.permutations`."""
    return (~torch.eye(count, dtype=torch.bool)).nonzero()


@dataclass(frozen=True)
class LinearForms:
    """Sparse rows over a vector of terms: form i is Σ_t `weight[i, t]` · terms[`index[i, t]`]."""

    index: Tensor
    weight: Tensor

    @staticmethod
    def of(rows: Sequence[dict[int, float]]) -> "LinearForms":
        width = max(map(len, rows), default=1)
        index = [[*row, *[ONE] * (width - len(row))] for row in rows]
        weight = [[*row.values(), *[0.0] * (width - len(row))] for row in rows]
        return LinearForms(
            torch.tensor(index, dtype=torch.long).view(-1, width),
            torch.tensor(weight, dtype=torch.float64).view(-1, width),
        )

    @staticmethod
    def join(parts: Sequence["LinearForms"]) -> "LinearForms":
        width = max(part.index.shape[1] for part in parts)
        index = [pad(part.index, (0, width - part.index.shape[1]), value=ONE) for part in parts]
        weight = [pad(part.weight, (0, width - part.index.shape[1])) for part in parts]
        return LinearForms(torch.cat(index), torch.cat(weight))

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, rows: Tensor | slice) -> "LinearForms":
        return LinearForms(self.index[rows], self.weight[rows])

    def __call__(self, terms: Tensor) -> Tensor:
        """`[..., terms]` to `[..., forms]`."""
        return (terms[..., self.index] * self.weight).sum(-1)

    def peaks(self, terms: Tensor) -> Tensor:
        """As a call, but with only the largest form of each spread. `peak_places` says where each is from."""
        if not self.spreads:
            return self(terms)
        spread = (each.largest(terms)[..., None] for each in self.spreads)
        return torch.cat([self._singles(terms), *spread], dim=-1)

    @cached_property
    def peak_places(self) -> Tensor:
        is_single = torch.ones(len(self), dtype=torch.bool)
        for spread in self.spreads:
            is_single[spread.forms] = False
        starts = torch.tensor([spread.forms.start for spread in self.spreads], dtype=torch.long)
        return torch.cat([is_single.nonzero()[:, 0], starts])

    def squared_excess(self, terms: Tensor) -> Tensor:
        """The sum of squares of the forms that are above zero."""
        of_singles = self._singles(terms).nan_to_num(0.0).clamp(min=0).square().sum(-1)
        return sum((spread.squared_excess(terms) for spread in self.spreads), of_singles)

    @property
    def work(self) -> int:
        """How many forms `peaks` evaluates."""
        return len(self._singles) + sum(2 * len(spread.high) for spread in self.spreads)

    @cached_property
    def _singles(self) -> "LinearForms":
        return self[self.peak_places[: len(self.peak_places) - len(self.spreads)]]

    @cached_property
    def spreads(self) -> list[Spread]:
        """They are read off the forms, so a gap whose pairs have been given unlike margins is none."""
        if len(self) < _FEWEST_IN_SPREAD * (_FEWEST_IN_SPREAD - 1):
            return []
        lengths = self.index[:, 0].unique_consecutive(return_counts=True)[1]
        starts = lengths.cumsum(0) - lengths
        found: list[Spread] = []
        for start, others in torch.stack([starts, lengths], 1)[lengths >= _FEWEST_IN_SPREAD - 1].tolist():
            if (not found or start >= found[-1].forms.stop) and (spread := self._spread(start, others + 1)):
                found.append(spread)
        return found

    def _spread(self, start: int, groups: int) -> Spread | None:
        forms = slice(start, start + groups * (groups - 1))
        if forms.stop > len(self) or self.index.shape[1] < 2:
            return None
        index = self.index[forms]
        weight = self.weight[forms]
        rates = torch.cat([index[:1, 0], index[: groups - 1, 1]])
        is_every_pair = index[:, :2].equal(rates[ordered_pairs(groups)])
        are_alike = (index[:, 2:] == index[0, 2:]).all() and (weight == weight[0]).all()
        if not (is_every_pair and are_alike and weight[0, 0] > 0 > weight[0, 1]):
            return None
        ends = torch.cat([rates[:, None], rates[:, None], index[:groups, 2:]], dim=1)
        is_low = torch.arange(index.shape[1]) == 1
        weight = weight[:groups]
        return Spread(forms, LinearForms(ends, weight * ~is_low), LinearForms(ends, weight * is_low))

    def combine(self, multipliers: Tensor, terms: int) -> Tensor:
        """The weight `[terms]` of each term in Σ multiplier · piece."""
        weights = (self.weight * multipliers[:, None]).flatten()
        return weights.new_zeros(terms).index_add_(0, self.index.flatten() % terms, weights)
