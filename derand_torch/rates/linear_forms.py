"""Expands a rate expression into linear forms, of which it is the largest."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import permutations, product, starmap
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from derand_torch.errors import DerandError
from derand_torch.rates.expressions import (
    Abs,
    Basic,
    Extreme,
    Gap,
    OverGroups,
    Rate,
    Sum,
    Value,
    Worst,
    restricted,
)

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
        """For a formula that `check_lowered` accepts with this `weight`."""
        match rate:
            case Basic():
                return [({self.number(rate): weight}, 0.0)]
            case Abs():
                return self.expand(rate.inner, weight) + self.expand(rate.inner, -weight)
            case Extreme():
                return [form for option in rate.options for form in self.expand(option, weight)]
            case Worst():
                return [_scaled(form, weight) for forms in self._by_group(rate) for form in forms]
            case Gap():
                return self._gap(rate, weight)
        forms: list[LinearForm] = [({}, weight * Sum.of(rate).constant)]
        for factor, term in Sum.of(rate).terms:
            forms = list(starmap(_added, product(forms, self.expand(term, weight * factor))))
        return forms

    def bounded_gap(self, excess: Rate) -> "LinearForms | None":
        """If `excess` is one gap less its bound, the forms that `expand` gives, without a loop over pairs."""
        whole = Sum.of(excess)
        match whole.terms:
            case ((weight, Gap(rate=Basic()) as gap),) if weight > 0:
                numbers = torch.tensor([[list(own) for own, _ in forms] for forms in self._compared(gap)])
                pairs = numbers[:, ordered_pairs(numbers.shape[1]), 0].flatten(0, 1)
                weights = torch.tensor([weight * gap.factor, -weight, whole.constant], dtype=torch.float64)
                return LinearForms(pad(pairs, (0, 1), value=ONE), weights.repeat(len(pairs), 1))
        return None

    def _size(self, rate: Rate) -> int:
        match rate:
            case Sum():
                return math.prod(self._size(term) for _, term in rate.terms)
            case Abs():
                return 2
            case Extreme():
                return sum(map(self._size, rate.options))
            case OverGroups():
                chosen = 2 if isinstance(rate, Gap) else 1
                return len(classes_run_over(rate, self.classes)) * math.perm(
                    len(self.groups[rate.by]), chosen
                )
        return 1

    def _gap(self, gap: Gap, weight: float) -> list[LinearForm]:
        pairs = (pair for forms in self._compared(gap) for pair in permutations(forms, 2))
        return [_added(_scaled(high, weight * gap.factor), _scaled(low, -weight)) for high, low in pairs]

    def _compared(self, gap: Gap) -> list[list[LinearForm]]:
        if len(self.groups[gap.by]) < 2:
            raise DerandError(f"{gap} compares groups, but the column {gap.by!r} holds only one.")
        return self._by_group(gap)

    def _by_group(self, over: OverGroups) -> list[list[LinearForm]]:
        """Its formula, for each class that it covers and each group."""
        if not (groups := self.groups[over.by]):
            raise DerandError(f"{over} runs over groups, but no row is in a group of {over.by!r}.")
        labels = classes_run_over(over, self.classes)
        return [[self.expand(in_group(over, each, label))[0] for each in groups] for label in labels]


def classes_run_over(over: OverGroups, classes: Sequence[Value]) -> Sequence[Value | None]:
    return classes if len(classes) > 2 and any(map(_lacks_class, over.leaves())) else [None]


def in_group(over: OverGroups, group: Value, label: Value | None) -> Sum:
    """Its formula on one group, with `label` as the class of the rates that name none."""

    def own(rate: Rate) -> Basic:
        assert isinstance(rate, Basic)
        return restricted(replace(rate, label=label) if _lacks_class(rate) else rate, {over.by: group})

    whole = Sum.of(over.rate)
    return Sum(tuple((weight, own(rate)) for weight, rate in whole.terms), whole.constant)


def _lacks_class(rate: Basic) -> bool:
    return rate.definition.per_class and rate.label is None


def _scaled(form: LinearForm, factor: float) -> LinearForm:
    weights, constant = form
    return {rate: factor * weight for rate, weight in weights.items()}, factor * constant


def _added(first: LinearForm, second: LinearForm) -> LinearForm:
    (own, constant), (other, more) = first, second
    return own | {rate: own.get(rate, 0.0) + weight for rate, weight in other.items()}, constant + more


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

    def sides(self) -> tuple[Tensor, Tensor]:
        """Of forms that set one rate against another: each one's rate of positive weight, and its other."""
        order = self.weight[:, :2].argsort(dim=1, descending=True)
        lowered, raised = self.index.gather(1, order).unbind(1)
        return lowered, raised

    def combine(self, multipliers: Tensor, terms: int) -> Tensor:
        """The weight `[terms]` of each term in Σ multiplier · piece."""
        weights = (self.weight * multipliers[:, None]).flatten()
        return weights.new_zeros(terms).index_add_(0, self.index.flatten() % terms, weights)
