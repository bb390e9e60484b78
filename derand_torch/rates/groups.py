"""Which groups of a column are compared, and which are left out."""

from typing import NamedTuple

from derand_torch.errors import DerandError
from derand_torch.rates.cells import column
from derand_torch.rates.expressions import Value, spell
from derand_torch.rates.labels import GROUP, Labels
from derand_torch.rates.levels import MAX_GROUPS, blank_groups
from derand_torch.rates.problem import Problem

NO_GROUP = -1
_MOST_NAMES = 8

Sizes = dict[Value, int]  # each group's rows


class Groups(NamedTuple):
    compared: Sizes
    small: Sizes  # left out for having fewer rows than the problem's `min_group`


def groups_of(problem: Problem, name: str, labels: Labels) -> Groups:
    """Small groups are left out only if two others remain, since a gap over none would hold by default."""
    codes = column(labels, name).long()
    held = labels.counts_by(codes)
    if name == GROUP and labels.group_probabilities is not None:
        held = dict(enumerate((labels.times.double() @ labels.group_probabilities).round().long().tolist()))
    names = problem.levels.get(name)
    if names is None:
        sizes: Sizes = {code: held[code] for code in numbered_groups(sorted(held))}
    else:
        if max(held, default=0) >= len(names):
            raise DerandError(
                f"{name!r} holds {max(held)}, but its levels name only 0 to {len(names) - 1}. "
                "Name every group, or give -1 to rows that are in none."
            )
        blank = [] if problem.blank_is_group else blank_groups(names)
        sizes = {group: held.get(code, 0) for code, group in enumerate(names) if code not in blank}

    small = {group: rows for group, rows in sizes.items() if rows < problem.min_group}
    if len(sizes) - len(small) < 2:
        small = {}
    compared = {group: rows for group, rows in sizes.items() if group not in small}
    if len(compared) > MAX_GROUPS:
        raise DerandError(
            f"{name!r} has {len(compared):,} groups, and the limit is {MAX_GROUPS}. Merge some."
        )
    return Groups(compared, small)


def numbered_groups(codes: list[int]) -> list[int]:
    """Those of the distinct, sorted `codes` that are groups. Two groups may be written as signs.

    >>> numbered_groups([-1, 0, 1]), numbered_groups([-1, 0]), numbered_groups([-1, 1])
    ([0, 1], [0], [-1, 1])
    """
    return codes if codes == [-1, 1] else [code for code in codes if code != NO_GROUP]


def require_enough(problem: Problem, name: str, groups: Groups) -> None:
    if min(groups.compared.values()) < problem.min_group:
        largest = dict(sorted(groups.compared.items(), key=lambda item: -item[1]))
        raise DerandError(
            f"min_group={problem.min_group:,} leaves no two groups of {name!r} to compare. The training rows "
            f"have {listed(largest)}. Lower it."
        )


def listed(sizes: Sizes) -> str:
    """
    >>> listed({"Other": 1, 7: 12})
    "'Other' (1 row), 7 (12 rows)"
    """
    parts = [f"{spell(group)} ({rows:,} row{'s' * (rows != 1)})" for group, rows in sizes.items()]
    more = f" and {len(parts) - _MOST_NAMES:,} more" if parts[_MOST_NAMES:] else ""
    return ", ".join(parts[:_MOST_NAMES]) + more
