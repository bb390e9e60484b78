"""Searches for subgroups whose error rates differ from those of all other rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import betainc, rel_entr

from derand_torch.errors import DerandError
from derand_torch.guarantees.occam import risk, step_up

_NARROWINGS = 45


@dataclass(frozen=True)
class Partition:
    """Each row's index into `names`, or −1 for none. `prior` weighs each of its subgroups' tests."""

    codes: np.ndarray
    names: list[str]
    prior: float = 1.0


@dataclass(frozen=True)
class Metric:
    """The mean of each row's `loss`, from 0 to 1, over the rows that are `counted`."""

    name: str
    loss: np.ndarray
    counted: np.ndarray


@dataclass(frozen=True)
class Units:
    """Each row's weight, its key or how many `times` it occurs. Rows that share a key are not independent."""

    weight: np.ndarray | None = None
    key: np.ndarray | None = None
    times: np.ndarray | None = None


@dataclass(frozen=True)
class Finding:
    subgroup: str
    metric: str
    rows: int
    value: float
    rest: float
    adjusted_p: float


@dataclass(frozen=True)
class Search:
    findings: list[Finding]  # worst first
    subgroups: int
    tests: int


class _Count(NamedTuple):
    """`rows` is how many independent rows of equal weight some rows are worth."""

    total: float
    rows: float

    @property
    def mean(self) -> float:
        return self.total / self.rows


class _Test(NamedTuple):
    subgroup: str
    metric: str
    prior: float
    rows: int
    inside: _Count
    rest: _Count


def search(
    columns: Sequence[Partition],
    groups: Partition | None,
    metrics: Sequence[Metric],
    *,
    units: Units | None = None,
    tolerance: float = 0.05,
    confidence: float = 0.95,
    min_rows: int = 30,
) -> Search:
    """Test each value of each column, alone and within each group, against the rest.

    On average, at most a share 1 − `confidence` of the findings truly differ by `tolerance` or less. That
    assumes partitions and priors that were not chosen by looking at the losses, and independent rows. With
    weights or repeated keys, each side counts as Kish's effective number of keys, which is an approximation.
    """
    delta = risk(confidence)
    if not 0 <= tolerance < 1:
        raise DerandError(f"The tolerance is a difference of rates, from 0 to below 1, not {tolerance!r}.")
    if min_rows < 1:
        raise DerandError(f"A subgroup needs at least one row, so the least size cannot be {min_rows}.")
    if not metrics:
        return Search([], 0, 0)
    weight, unit, times = _filled(units or Units(), len(metrics[0].loss))
    tests = [
        test
        for partition in _distinct(_partitions(columns, groups, times, min_rows), times, min_rows)
        for metric in metrics
        for test in _tests(partition, metric, weight, unit, times, min_rows)
    ]
    if not tests:
        return Search([], 0, 0)
    inside, rest = np.array([(test.inside, test.rest) for test in tests]).transpose(1, 2, 0)
    exact = all(metric.loss.dtype == bool for metric in metrics)
    adjusted = step_up(difference_p_values(inside, rest, tolerance, exact), [test.prior for test in tests])
    findings = [
        Finding(test.subgroup, test.metric, test.rows, test.inside.mean, test.rest.mean, p)
        for test, p in zip(tests, adjusted.tolist(), strict=True)
        if p <= delta
    ]
    findings.sort(key=lambda finding: finding.rest - finding.value)
    return Search(findings, len({test.subgroup for test in tests}), len(tests))


def _filled(units: Units, rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Every row's weight, unit and times."""
    weight = np.ones(rows) if units.weight is None else units.weight / units.weight.max()
    unit = np.arange(rows) if units.key is None else np.unique(units.key, return_inverse=True)[1]
    return weight, unit, np.ones(rows) if units.times is None else units.times


def _tests(
    partition: Partition,
    metric: Metric,
    weight: np.ndarray,
    unit: np.ndarray,
    times: np.ndarray,
    min_rows: int,
) -> Iterator[_Test]:
    counted = metric.counted & (weight > 0)
    codes = partition.codes[counted] + 1
    weight = weight[counted]
    times = times[counted]
    mass = weight * times
    parts = len(partition.names) + 1
    totals, masses, sizes = (
        np.bincount(codes, each, parts) for each in (mass * metric.loss[counted], mass, times)
    )
    # Only its squares are used, and a row that occurs n times adds n of those.
    by_unit = sparse.csr_array((weight * np.sqrt(times), (codes, unit[counted])), (parts, len(unit)))
    whole = by_unit.sum(0)
    squares = by_unit.power(2).sum(1)
    rest_squares = whole @ whole - 2 * (by_unit @ whole) + squares
    rest_squares = rest_squares.clip(min=weight.min(initial=1) ** 2)  # rounding may leave nothing
    rest_totals = totals.sum() - totals
    rest_masses = masses.sum() - masses
    for part, name in enumerate(partition.names, 1):
        if min_rows <= sizes[part] <= sizes.sum() - min_rows:
            inside = _effective(totals[part], masses[part], squares[part])
            rest = _effective(rest_totals[part], rest_masses[part], rest_squares[part])
            yield _Test(name, metric.name, partition.prior, int(sizes[part]), inside, rest)


def _effective(total: float, weight: float, squares: float) -> _Count:
    worth = weight / squares
    return _Count(float(min(total, weight) * worth), float(weight * worth))


def difference_p_values(first: np.ndarray, second: np.ndarray, tolerance: float, exact: bool) -> np.ndarray:
    """For "the true means differ by at most `tolerance`", for independent samples `[2, tests]`.

    A sample is its total loss and its rows. If the lower mean were t, each would have a tail probability, and
    Fisher's rule would combine the two. The largest result over t is valid whatever t is, at any size.
    `exact` is for losses of 0 or 1.
    """
    difference = np.divide(*first) - np.divide(*second)
    p_values = np.ones(len(difference))
    beyond = np.abs(difference) > tolerance
    if not beyond.any():
        return p_values
    high_total, high_rows = np.where(difference > 0, first, second)[:, beyond]
    low_total, low_rows = np.where(difference > 0, second, first)[:, beyond]

    def log_tails(t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rising = log_tail(high_total, high_rows, t + tolerance, exact)
        return rising, rising + log_tail(low_rows - low_total, low_rows, 1 - t, exact)

    # Both tails are log-concave in t, so their product has one peak.
    left = np.zeros(len(high_rows))
    right = np.full(len(high_rows), 1 - tolerance)
    for _ in range(_NARROWINGS):
        thirds = (2 * left + right) / 3, (left + 2 * right) / 3
        (rising, early), (_, late) = map(log_tails, thirds)
        rightward = (early < late) | np.isinf(rising)
        left = np.where(rightward, thirds[0], left)
        right = np.where(rightward, right, thirds[1])
    peak = np.maximum(log_tails((left + right) / 2)[1], -1e4)
    p_values[beyond] = 2 * np.exp(peak) * (1 - peak)  # twice, as the data chose the direction
    return p_values.clip(max=1)


def _partitions(
    columns: Sequence[Partition], groups: Partition | None, times: np.ndarray, min_rows: int
) -> Iterator[Partition]:
    """Simplest first, so that a set of rows with several descriptions gets the shortest."""
    columns = [_only(column, _sizes(column, times) >= min_rows) for column in columns]
    yield from columns
    if groups is None:
        return
    yield groups
    count = len(groups.names)
    for column in columns:
        both = (column.codes >= 0) & (groups.codes >= 0)
        pairs, codes = np.unique(np.where(both, column.codes * count + groups.codes, -1), return_inverse=True)
        names = [
            f"{column.names[p // count]} and {groups.names[p % count]}" for p in pairs.tolist() if p >= 0
        ]
        yield Partition(codes - (not both.all()), names, column.prior * groups.prior)


def _distinct(partitions: Iterator[Partition], times: np.ndarray, min_rows: int) -> Iterator[Partition]:
    """Drops the subgroups that hold the same rows as an earlier one, since each test raises the bar."""
    seen: set[float] = set()
    marks = None
    for partition in partitions:
        if marks is None:
            marks = np.random.default_rng(0).random(len(partition.codes))
        sums = np.bincount(partition.codes + 1, marks, len(partition.names) + 1)[1:]
        new = np.array([each not in seen for each in sums.tolist()], bool)
        seen.update(sums.tolist())
        yield _only(partition, new & (_sizes(partition, times) >= min_rows))


def _sizes(partition: Partition, times: np.ndarray) -> np.ndarray:
    return np.bincount(partition.codes + 1, times, len(partition.names) + 1)[1:]


def _only(partition: Partition, kept: np.ndarray) -> Partition:
    renumbered = np.append(np.where(kept, kept.cumsum() - 1, -1), -1)
    return Partition(
        renumbered[partition.codes], [partition.names[i] for i in np.flatnonzero(kept)], partition.prior
    )


def log_tail(total: np.ndarray, rows: np.ndarray, mean: np.ndarray, exact: bool) -> np.ndarray:
    """log P(a total this high or higher) at the true `mean`: binomial if `exact`, else Hoeffding's bound."""
    if not exact:
        return np.where(total > rows * mean, -rows * _divergence((total / rows).clip(0, 1), mean), 0.0)
    with np.errstate(divide="ignore"):
        return np.where(total > 0, np.log(betainc(total, rows - total + 1, mean)), 0.0)


def _divergence(observed: np.ndarray, true: np.ndarray) -> np.ndarray:
    return rel_entr(observed, true) + rel_entr(1 - observed, 1 - true)
