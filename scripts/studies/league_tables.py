"""The league's tables. Each has its features, a `group` and a `label` of 0 or 1."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from derand_torch.datasets import named_source

MOST_TRAINING_ROWS = 8_000
POPULATION = 60_000


class Split(NamedTuple):
    """`new_label` is each new row's probability of a positive, where that is known, and else its label."""

    x: pd.DataFrame
    label: np.ndarray
    group: np.ndarray
    new_x: pd.DataFrame
    new_label: np.ndarray
    new_group: np.ndarray


class Table(NamedTuple):
    name: str
    frame: pd.DataFrame
    training_rows: int = MOST_TRAINING_ROWS

    def split(self, seed: int) -> Split:
        """Two thirds of the rows to fit, up to `training_rows`, and the rest to judge."""
        order = np.random.default_rng(seed).permutation(len(self.frame))
        x = self.frame.drop(columns=["label", "group", "truth"], errors="ignore")
        x = x.astype(dict.fromkeys(x.select_dtypes(exclude="number"), "category"))
        old, new = np.split(order, [min(self.training_rows, 2 * len(x) // 3)])
        label, group = self.frame.label.to_numpy(), self.frame.group.to_numpy()
        truth = self.frame.get("truth", self.frame.label).to_numpy()
        return Split(x.iloc[old], label[old], group[old], x.iloc[new], truth[new], group[new])


def public() -> Iterator[Table]:
    """Every Parquet file in the folder `league` of DERAND_DATA_DIR."""
    paths = sorted(Path(os.environ.get("DERAND_DATA_DIR", ""), "league").glob("*.parquet"))
    if not paths:
        raise SystemExit("Put the tables in $DERAND_DATA_DIR/league, as docs/league.md describes them.")
    return (Table(path.stem, pd.read_parquet(path)) for path in paths)


def named() -> Iterator[Table]:
    """From the named datasets, with labels or groups that no public table has."""
    adult = _raw("adult").drop(columns="fnlwgt")
    rich = adult.pop("income") == ">50K"
    yield _table("adult by age", adult, rich, np.digitize(adult.age, [35, 55]), "age", rows=5_000)
    yield _table("long hours", adult, adult["hours-per-week"] > 40, adult.sex, "hours-per-week", "sex")
    gains = adult["capital-gain"] > 0
    yield _table("capital gains", adult, gains, adult.race == "White", "capital-gain", "race", rows=6_000)
    is_manager = adult.occupation.isin(["Exec-managerial"])
    yield _table("managers", adult, is_manager, adult.sex, "occupation", "sex", rows=2_000)

    law = _raw("law_school").dropna(subset=["race1", "gender"])
    passed = law.pop("pass_bar")
    race = law.race1.where(law.race1.isin(["white", "black"]), "other")
    yield _table("bar exam by race", law, passed, race, "race1")
    yield _table("bar exam by sex", law, passed, law.gender, "gender", rows=4_000)
    grades = ("zfygpa", "zgpa", "decile1", "decile3")
    yield _table("law grades", law, law.zgpa > 0, race == "white", "race1", *grades, rows=3_000)

    compas = _raw("compas").drop(columns=["is_recid", "age_cat"])
    yield _table("compas by sex", compas, compas.pop("two_year_recid"), compas.sex, "sex")
    crime = _raw("crime").iloc[:, 5:].dropna(axis=1)
    rate = crime.pop("ViolentCrimesPerPop")
    yield _table("crime", crime, rate > rate.median(), crime.pctUrban > 0.5, "pctUrban")
    abalone = _raw("abalone")
    yield _table("abalone", abalone, abalone.pop("rings") > 9, abalone.sex == "F", "sex")


def made_up() -> Iterator[Table]:
    """Populations in which each row's probability of a positive is known, so that their rates are too."""
    yield _population("two groups", 0, rows=6_000, shares=[0.6, 0.4], shift=0.8, bias=0.5)
    yield _population("few rows", 1, rows=1_000, shares=[0.5, 0.5], shift=0.6, bias=0.4)
    yield _population("rare, uneven", 2, rows=5_000, shares=[0.75, 0.18, 0.07], shift=0.5, bias=0.3, base=-4)
    yield _population("rare, alike", 3, rows=3_000, shares=[0.5, 0.5], shift=0, bias=0, base=-4)
    yield _population("five groups", 4, rows=6_000, shares=[0.5, 0.25, 0.13, 0.08, 0.04], shift=0.5, bias=0.3)
    yield _population("hidden group", 5, rows=4_000, shares=[0.85, 0.15], shift=0.25, bias=0.6)


def _population(
    name: str, seed: int, rows: int, shares: list[float], shift: float, bias: float, base: float = -0.7
) -> Table:
    """The groups' features lie about `shift` apart, and their log odds a further `bias`."""
    random = np.random.default_rng(seed)
    group = random.choice(len(shares), POPULATION, p=shares)
    centres = np.linalg.qr(random.normal(size=(8, 8)))[0][: len(shares)] * shift
    centres[:, 0] -= np.linspace(0, shift, len(shares))
    x = random.normal(size=(POPULATION, 8)) + centres[group]
    kind = random.integers(12, size=POPULATION)
    signal = x[:, 0] + 0.7 * x[:, 1] + 0.5 * x[:, 2] * x[:, 3] + 0.8 * (x[:, 4] > 0.5)
    offsets = random.normal(0, 0.4, 12)[kind] - np.linspace(0, bias, len(shares))[group]
    truth = expit(base + 1.3 * signal + offsets)
    frame = pd.DataFrame(x.round(2), columns=list("abcdefgh")).assign(kind=[f"k{each}" for each in kind])
    label = (random.random(POPULATION) < truth).astype(int)
    return Table(name, frame.assign(group=group, label=label, truth=truth), rows)


def _raw(name: str) -> pd.DataFrame:
    frame = pd.concat(named_source(name).chunks())
    frame = frame.mask(frame.isin(["?", ""]))
    for column in frame:
        with suppress(ValueError):
            frame[column] = pd.to_numeric(frame[column]).astype(float)
    return frame


def _table(
    name: str, frame: pd.DataFrame, label: Any, group: Any, *hidden: str, rows: int = MOST_TRAINING_ROWS
) -> Table:
    columns = {"label": np.asarray(label, int), "group": pd.factorize(np.asarray(group))[0]}
    return Table(name, frame.drop(columns=list(hidden)).assign(**columns), rows)
