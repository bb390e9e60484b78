"""Adult. Becker and Kohavi 1996, UCI Machine Learning Repository, doi:10.24432/C5XW20, CC BY 4.0."""

from functools import partial

from derand_torch.datasets import EMBEDDED
from derand_torch.encoding.features import Buckets, Category
from derand_torch.encoding.source import Fit, Source
from derand_torch.tables.reader import read_chunks

COLUMNS = """age workclass fnlwgt education education-num marital-status occupation relationship race sex
capital-gain capital-loss hours-per-week native-country income""".split()  # noqa: SIM905
CATEGORIES = """workclass education marital-status occupation relationship race sex
native-country""".split()  # noqa: SIM905
FEATURES: dict[str, Fit] = {
    **dict.fromkeys(CATEGORIES, Category.fit),
    "age": partial(Buckets.fit, percentiles=(25, 50, 75)),
    "capital-gain": partial(Buckets.fit, edges=(1, 4000, 10000)),
    "capital-loss": partial(Buckets.fit, edges=(1, 1800, 1950)),
    "hours-per-week": partial(Buckets.fit, edges=(39, 41, 50)),
    "education-num": partial(Buckets.fit, edges=(8, 9, 11)),
}


def source(regression: bool) -> Source:
    return Source(
        "adult",
        partial(read_chunks, EMBEDDED / "adult.data.gz", headerless=COLUMNS),
        target="income",
        positive=">50K",
        groups=["sex"],
        protected="Female",
        features=FEATURES,
        headerless=COLUMNS,
    )
