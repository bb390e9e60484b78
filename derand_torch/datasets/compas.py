"""COMPAS. Angwin, Larson, Mattu and Kirchner, ProPublica 2016."""

from functools import partial

import pandas as pd

from derand_torch.datasets._download import Download
from derand_torch.encoding.features import Buckets, Category, Scalar
from derand_torch.encoding.source import Fit, Source
from derand_torch.tables.values import finite, parse_numbers, to_levels

FEATURES: dict[str, Fit] = {
    **dict.fromkeys(("c_charge_degree", "race", "score_text", "sex"), Category.fit),
    "age": partial(Buckets.fit, percentiles=(20, 40, 60, 80, 90)),
    "decile_score": partial(Buckets.fit, percentiles=(20, 40, 60, 80, 90), cumulative=True),
    "priors_count": partial(Buckets.fit, percentiles=(50, 70, 80, 90), cumulative=True),
    "days_b_screening_arrest": Scalar.fit,
}
FILE = Download(
    "https://raw.githubusercontent.com/propublica/compas-analysis/master/compas-scores-two-years.csv",
    columns=[*FEATURES, "age_cat", "is_recid", "two_year_recid"],
    sha256="c451db85908b2f7fef1d83203bedf6b71ecda0d5af468d82ae62178f91d0cc7d",
)


def _screened() -> list[pd.DataFrame]:
    """The rows that ProPublica's analysis keeps."""
    table = FILE.read()
    days, recidivism = (
        finite(table[name], parse_numbers(table[name]), "number")
        for name in ("days_b_screening_arrest", "is_recid")
    )
    ordinary_traffic = to_levels(table["c_charge_degree"]) == "O"
    return [
        table[
            (abs(days) <= 30)
            & (recidivism != -1)
            & ~ordinary_traffic
            & to_levels(table["score_text"]).notna()
        ]
    ]


def source(regression: bool) -> Source:
    return Source(
        "compas", _screened, "two_year_recid", groups=["sex"], protected="Female", features=FEATURES
    )
