"""Whether constraints carry over to new rows: small groups, and the price of a confidence on Adult."""

import argparse
from collections import defaultdict

import numpy as np
from common import fit, fit_boosted, setup_of, show

import derand_torch as dr
from derand_torch.app.run.setup import Setup
from derand_torch.kernels.deterministic import Deterministic
from derand_torch.solvers.rows import count_model
from derand_torch.strategies.base import single

SEEDS = range(100, 110)  # the method's settings were chosen on other splits
FEW_ROWS = "dataset.split=[0.15356,0,0.84644]"  # 5,000 of Adult's
CASES = {
    "Adult, 5,000 rows; White, Black, other": [
        FEW_ROWS,
        "dataset.groups=[race]",
        "dataset.min_group_size=2000",
    ],
    "Adult, 5,000 rows; sex": [FEW_ROWS],
    "COMPAS; sex": ["dataset=compas"],
    "COMPAS; race": ["dataset=compas", "dataset.groups=[race]"],
    "Crime": ["dataset=crime"],
    "Law School": ["dataset=law_school"],
}


def on_test(setup: Setup, model: Deterministic) -> tuple[float, float, bool]:
    figures = setup.compiled.figures(
        setup.compiled.terms(count_model(model, setup.compiled, setup.rows["test"]))
    )
    return figures.objective, figures.disparity, figures.violation <= 0


def models(setup: Setup, seed: int) -> tuple[Deterministic, Deterministic]:
    """The unconstrained model, and `auto` with smoothing."""
    if setup.config["model"]["name"] == "boosted":
        plain, model = fit_boosted(setup, dr.Auto(seed=seed))
    else:
        train = setup.dataset.splits["train"]
        model = fit(setup.compiled.problem, train, dr.Auto(seed=seed), smoothing=True)[1].models["auto"]
        plain = fit(dr.Problem(), train, steps=60, every=2**31)[0].ensemble
    pool = plain.pool
    return single(pool.members, pool.trained.nonzero()[0]), model


def small_groups(model: str) -> None:
    lines = []
    for name, overrides in CASES.items():
        found = []
        for seed in SEEDS:
            setup = setup_of(*overrides, f"model={model}", f"seed={seed}")
            found.append([on_test(setup, each)[:2] for each in models(setup, seed)])
        lines.append((name, *np.mean(found, axis=0).ravel().tolist()))
    show(
        f"Small groups, {model}",
        ["rows and groups", "unconstrained error", "gap", "auto's error", "gap"],
        lines,
    )


def confidence() -> None:
    found = defaultdict(list)
    for seed in SEEDS:
        setup = setup_of("model=boosted", "task.slack=0.05", f"seed={seed}")
        for level in (None, 0.9):
            model = fit_boosted(setup, dr.Auto(seed=seed), confidence=level)[1]
            found[level].append(on_test(setup, model))
    lines = [(level, *np.mean(values, axis=0).tolist()) for level, values in found.items()]
    show("Adult, boosted, slack 0.05", ["confidence", "test error", "test gap", "met on test"], lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["boosted", "linear", "confidence"])
    study = parser.parse_args().study
    confidence() if study == "confidence" else small_groups(study)
