"""Abalone. Nash et al. 1994, UCI Machine Learning Repository, doi:10.24432/C55C7W, CC BY 4.0.

The embedded copy has a header added.
"""

from functools import partial

from derand_torch.datasets import EMBEDDED
from derand_torch.encoding.derived import Derived
from derand_torch.encoding.features import Category, Scalar
from derand_torch.encoding.source import Source
from derand_torch.tables.reader import read_chunks

MEASURES = (
    "length",
    "diameter",
    "height",
    "whole_weight",
    "shucked_weight",
    "viscera_weight",
    "shell_weight",
)


def source(regression: bool) -> Source:
    return Source(
        "abalone",
        partial(read_chunks, EMBEDDED / "abalone.csv.gz"),
        target="rings",
        features={"sex": Category.fit, **dict.fromkeys(MEASURES, Scalar.fit)},
        derived={} if regression else {"rings": Derived("rings", "clip", [5, 14])},
        headerless=("sex", *MEASURES, "rings"),
    )
