"""The study of wrong verdicts, with fewer samples and a larger risk."""

from importlib import import_module
from pathlib import Path

import pytest
from scipy import stats

SAMPLES = 60
RISK = 0.2


@pytest.mark.parametrize(
    "case",
    [
        "a gap, a group with about 8 positives",
        "equal precision",
        "average odds",
        "lognormal weights that rise with the error",
        "100 keys of 1 to 40 rows",
        "squared error with rare large errors",
        "the same with targets out of range",
    ],
)
def test_a_limit_that_is_just_broken_seldom_holds(case, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts" / "studies")
    share = import_module("certificates").wrongly_holds(case, SAMPLES, RISK)
    assert share * SAMPLES <= stats.binom.ppf(0.99, SAMPLES, RISK)
