"""Whether certificates are valid, and how tight they are on Adult.

For validity, units (rows, or keys with their rows) are drawn with replacement from a finite population, so
the true value is an exact count. The limit is set just short of it, so every "holds" is wrong.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

import derand_torch as dr
from derand_torch.guarantees.measured import Measured
from derand_torch.guarantees.occam import price
from derand_torch.guarantees.verdicts import proven_excess
from derand_torch.kernels.output import Output
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import Labels
from derand_torch.solvers.rows import count_decisions

UNITS = 20_000


@dataclass(frozen=True)
class Population:
    """A unit's rows are consecutive."""

    decisions: Tensor
    labels: Labels
    sizes: np.ndarray

    def sample(self, units: int, random: np.random.Generator) -> tuple[Tensor, Labels]:
        drawn = random.integers(len(self.sizes), size=units)
        sizes = self.sizes[drawn]
        shifts = self.sizes.cumsum()[drawn] - sizes.cumsum()
        rows = torch.from_numpy(np.arange(sizes.sum()) + shifts.repeat(sizes))
        key = torch.from_numpy(np.arange(units).repeat(sizes))
        return self.decisions[rows], replace(self.labels[rows], key=key)


def population(
    shares: tuple[float, ...] = (0.5, 0.5),
    weigh: Callable[[np.ndarray], np.ndarray] | None = None,
    most_rows: int = 1,
    mixed_keys: bool = False,
    outliers: float | None = None,
) -> Population:
    """Each unit has a normal `trait` that raises its errors, and with them its weight and its number of rows.

    Args:
        shares: Of the groups. The first has more errors, and more of them are false negatives.
        mixed_keys: Whether a key's rows may be in different groups.
        outliers: Makes it a regression, in which one unit in 50 has this target and is predicted near 0.
    """
    random = np.random.default_rng(0)
    trait = random.normal(size=UNITS)
    sizes = np.exp(1.5 + trait).round().clip(1, most_rows).astype(int)
    group = random.choice(len(shares), UNITS, p=shares).repeat(sizes)
    trait = trait.repeat(sizes)
    if mixed_keys:
        group = random.choice(len(shares), len(trait), p=shares)
    if outliers is None:
        y = random.integers(2, size=len(trait))
        wrong = trait + 0.7 * random.normal(size=len(trait)) + 0.6 * (group == 0) * (2 * y - 1) > 1.2
        decisions = y ^ wrong
    else:
        decisions = random.uniform(0, 0.3, len(trait)) + 0.05 * (group == 0)
        y = np.where(trait > 2.05, outliers, (decisions + 0.03 * random.normal(size=len(trait))).clip(0, 1))
    labels = Labels.of(y, group, sample_weight=weigh(trait) if weigh else None)
    return Population(torch.from_numpy(decisions), labels, sizes)


def lognormal(trait: np.ndarray) -> np.ndarray:
    return np.exp(trait)


def few_heavy(trait: np.ndarray) -> np.ndarray:
    return np.where(trait > 1.65, 20.0, 1.0)


# The quantity that is bounded from above, the units in a sample, and the population's settings.
CASES: dict[str, tuple[str, int, dict]] = {
    "one rate, 60 rows": ("error()", 60, {}),
    "a gap, 2,000 rows": ("gap(tpr())", 2000, {}),
    "a gap, a group with about 8 positives": ("gap(tpr())", 400, {"shares": (0.04, 0.96)}),
    "a gap, five groups of about 20 rows": ("gap(positive_rate())", 100, {"shares": (0.2,) * 5}),
    "a ratio of two groups' rates": ("gap(positive_rate(), factor=0.8)", 300, {}),
    "precision": ("-precision()", 100, {}),
    "equal precision": ("gap(precision())", 4000, {}),
    "equal precision, a small group": ("gap(precision())", 8000, {"shares": (0.1, 0.9)}),
    "average odds": ("gap(0.5 * tpr() + 0.5 * fpr())", 1000, {}),
    "average odds, three groups and weights": (
        "gap(0.5 * tpr() + 0.5 * fpr())",
        4000,
        {"shares": (0.2, 0.3, 0.5), "weigh": lognormal},
    ),
    "the worst group's worse error": ("max(worst(fnr()), worst(fpr()))", 400, {}),
    "F₂": ("-fscore(2)", 300, {}),
    "lognormal weights that rise with the error": ("error()", 300, {"weigh": lognormal}),
    "such weights, for a gap": ("gap(tpr())", 1000, {"weigh": lognormal}),
    "one row in 20 weighs 20 times as much": ("error()", 300, {"weigh": few_heavy}),
    "100 keys of 1 to 40 rows": ("error()", 100, {"most_rows": 40}),
    "such keys, for a gap": ("gap(tpr())", 300, {"most_rows": 40}),
    "keys that span the groups": ("gap(tpr())", 100, {"most_rows": 40, "mixed_keys": True}),
    "squared error with rare large errors": ("squared_error()", 300, {"outliers": 1}),
    "the same with weights and keys": (
        "squared_error()",
        1000,
        {"outliers": 1, "weigh": few_heavy, "most_rows": 5},
    ),
    "the same with targets out of range": ("squared_error()", 300, {"outliers": 5}),
    "a gap in a regression's bin": ("gap(share(0, 0.2))", 300, {"outliers": 1}),
}


def just_broken(quantity: str, everyone: Population) -> CompiledProblem:
    """A limit on `quantity` that the population misses by a hair."""
    output = (
        Output("regression", bounded=True) if everyone.decisions.is_floating_point() else Output("binary")
    )
    at_zero = CompiledProblem(dr.Problem(f"{quantity} <= 0"), output, everyone.labels)
    table = count_decisions(everyone.decisions, at_zero, everyone.labels)
    truth = at_zero.figures(at_zero.terms(table)).excess.item()
    return CompiledProblem(dr.Problem(f"{quantity} <= {truth - 1e-9:.12f}"), output, everyone.labels)


def holds(measured: Measured, level: float) -> bool:
    compiled = measured.compiled
    return proven_excess(measured, compiled.limits[compiled.stated], level) <= 0


def wrongly_holds(case: str, samples: int, level: float) -> float:
    quantity, units, settings = CASES[case]
    everyone = population(**settings)
    compiled = just_broken(quantity, everyone)
    random = np.random.default_rng(1)
    drawn = (everyone.sample(units, random) for _ in range(samples))
    return float(np.mean([holds(Measured(compiled, *sample), level) for sample in drawn]))


def wrongly_holds_after_choosing(samples: int, level: float, seeds: int = 20, kept: int = 5) -> float:
    """As with `strategy.seeds`, one of the best of equally bad models is picked on the certifying rows."""
    everyone = population()
    compiled = just_broken("error()", everyone)
    paid = price(
        {"selection": {"candidates": seeds, "kept": kept, "least_share": kept / seeds}}, False, level
    )
    assert paid is not None
    random = np.random.default_rng(1)
    verdicts = []
    for _ in range(samples):
        tried = [everyone.sample(300, random) for _ in range(seeds)]
        tried.sort(key=lambda sample: int((sample[0] != sample[1].y).sum()))
        verdicts.append(holds(Measured(compiled, *tried[random.integers(kept)]), paid.level))
    return float(np.mean(verdicts))


def validity(samples: int) -> None:
    print('| Case | Wrong "holds" |\n|---|---|')
    for case in CASES:
        print(f"| {case} | {wrongly_holds(case, samples, 0.05):.2%} |", flush=True)
    chosen = wrongly_holds_after_choosing(samples, 0.05)
    print(f"| one of the best 5 of 20 seeds, by Occam's hammer | {chosen:.2%} |")


def adult(seeds: int) -> None:
    """One ensemble, and the default strict VarBin with each seed."""
    from common import fit, show, timed

    from derand_torch.datasets import named_source
    from derand_torch.encoding.prepare import prepare
    from derand_torch.guarantees.certificate import certify_with_drift
    from derand_torch.training.lagrangian import outcome_of

    splits = prepare(named_source("adult"), seed=0).splits
    ensemble, data = outcome_of(fit(dr.Problem(dr.equalized_odds(0.02)), splits["train"])[0])
    compiled = data.require_compiled("This study")
    test = splits["test"]
    figures = []
    for seed in range(seeds):
        models = {"varbin": dr.VarBin(seed=seed, strict=True).fit(ensemble, data)}
        seconds, found = timed(
            lambda models=models: certify_with_drift(compiled, models, test, ensemble=ensemble, data=data), 1
        )
        entry = found.strategies["varbin"]
        gap = entry.constraints[0]
        drift = entry.drift
        figures.append(
            [
                gap.proven - gap.value,
                gap.high - gap.value,
                drift.observed,
                drift.usable_bound,
                drift.bound,
                seconds,
            ]
        )
    names = [
        "proven − TPR gap",
        "upper end − TPR gap",
        "drift",
        "usable bound",
        "theorem's bound",
        "CPU seconds",
    ]
    columns = np.array(figures, float).T
    show(
        "Adult",
        ["", "median", "largest"],
        [(n, np.median(c), c.max()) for n, c in zip(names, columns, strict=True)],
    )
    print(f"\nThe drift exceeded its usable bound for {(columns[2] > columns[3]).sum()} of {seeds} seeds.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["validity", "adult"])
    parser.add_argument("--samples", type=int, default=2000)
    parser.add_argument("--seeds", type=int, default=20)
    settings = parser.parse_args()
    if settings.study == "validity":
        validity(settings.samples)
    else:
        adult(settings.seeds)


if __name__ == "__main__":
    main()
