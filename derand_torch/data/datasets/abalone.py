"""Abalone. Nash et al. 1994, UCI Machine Learning Repository, doi:10.24432/C55C7W, CC BY 4.0.

The embedded copy has a header added.
"""

from functools import partial
from pathlib import Path

from derand_torch.data.derived import Derived
from derand_torch.data.features import Category, Scalar
from derand_torch.data.reader import read_chunks
from derand_torch.data.source import Source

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
        partial(read_chunks, Path(__file__).with_name("abalone.csv.gz")),
        target="rings",
        features={"sex": Category.fit, **dict.fromkeys(MEASURES, Scalar.fit)},
        derived={} if regression else {"rings": Derived("rings", "clip", [5, 14])},
        headerless=("sex", *MEASURES, "rings"),
    )
