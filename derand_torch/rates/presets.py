"""Named sets of constraints. The parity presets cover every group that the training rows hold."""

from collections.abc import Callable, Sequence

from derand_torch.arguments import checked
from derand_torch.rates.basic import fpr, positive_rate, share, tpr
from derand_torch.rates.expressions import Constraint, Rate, Sum, Value, gap


def demographic_parity(slack: float = 0.02, by: str = "group") -> list[Constraint]:
    """Any two groups' positive rates are within `slack`."""
    return [gap(positive_rate(), by) <= checked("slack", slack)]


def equal_opportunity(slack: float = 0.02, by: str = "group") -> list[Constraint]:
    """Any two groups' true-positive rates are within `slack`."""
    return [gap(tpr(), by) <= checked("slack", slack)]


def equalized_odds(slack: float = 0.02, by: str = "group") -> list[Constraint]:
    """Any two groups' true-positive rates are within `slack`, and so are their false-positive rates."""
    return [*equal_opportunity(slack, by), gap(fpr(), by) <= slack]


def four_fifths(ratio: float = 0.8, by: str = "group", label: Value | None = None) -> list[Constraint]:
    """Every group is decided `label` at least `ratio` times as often as any other.

    `label` is the outcome that people want, by default the positive class. Where 1 is a default on a loan,
    approvals are `label=0`.
    """
    return [gap(positive_rate(label=label), by, factor=ratio) <= 0]


def roc_matching(
    protected: Value, slack: float, targets: Sequence[float], tolerance: float
) -> tuple[list[Constraint], Rate]:
    """Constraints and objective for two heads per target FPR: the population's, then the group's."""
    constraints = []
    for everyone, target in enumerate(targets):
        theirs = everyone + len(targets)
        constraints += [
            abs(fpr(head=everyone) - target) <= tolerance,
            abs(fpr(head=theirs, group=protected) - target) <= tolerance,
            abs(tpr(head=everyone) - tpr(head=theirs, group=protected)) <= checked("slack", slack),
        ]
    return constraints, Sum(tuple((1 / len(targets), tpr(head=head)) for head in range(len(targets))))


def histogram_matching(protected: Value, slack: float, bins: int) -> list[Constraint]:
    """In each of `bins` equal bins of [0, 1], the group's share is within `slack` of the population's."""
    edges = [(index / bins, (index + 1) / bins) for index in range(bins)]
    return [abs(share(*ends, group=protected) - share(*ends)) <= checked("slack", slack) for ends in edges]


PRESETS: dict[str, Callable[..., list[Constraint]]] = {
    preset.__name__: preset for preset in (demographic_parity, equal_opportunity, equalized_odds, four_fifths)
}
