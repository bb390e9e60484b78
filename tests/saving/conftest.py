from functools import cache
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import people
from torch import nn

import derand_torch as dr

WIDTHS = {"binary": 1, "heads": 2, "multiclass": 3, "regression": 1}
PROBLEMS = {
    "binary": lambda: dr.Problem(dr.demographic_parity(0.05)),
    "heads": lambda: dr.Problem(dr.fpr(head=1) <= 0.4, objective=dr.tpr(head=0)),
    "multiclass": lambda: dr.Problem(dr.error(group=0) <= 0.8),
    "regression": lambda: dr.Problem(objective=dr.squared_error()),
}


def networks(bank, features, width):
    torch.manual_seed(0)
    if bank == "linear":
        return [nn.Linear(features, width) for _ in range(3)]
    return [nn.Sequential(nn.Linear(features, 8), nn.ReLU(), nn.Linear(8, width)) for _ in range(3)]


def centred(members, x):
    """Move each member's boundary into the rows, so that the members disagree on many."""
    with torch.no_grad():
        for member in members:
            list(member.parameters())[-1].sub_(member(x).mean(0))
    return members


@pytest.fixture(scope="session")
def x():
    return people(600)[0]


@pytest.fixture(scope="session")
def build():
    """A strategy's module for a lottery of three untrained members on the rows `x`."""

    @cache
    def build(strategy, kind="binary", bank="linear", keyed=False):
        x, y, group = people(600)
        members = centred(networks(bank, x.shape[1], WIDTHS[kind]), x)
        key = torch.arange(len(x)) // 3 if keyed else None
        post = dr.Derandomize(model=strategy)
        return post.fit(members, [0.2, 0.35, 0.45], x, y, group, problem=PROBLEMS[kind](), key=key)["model"]

    return build


@pytest.fixture(scope="session")
def adult_file():
    return Path(dr.__file__).parent / "data/datasets/adult.data.gz"


@pytest.fixture(scope="session")
def adult_frame(adult, adult_file):
    """All of Adult as pandas reads it: integers, text and NaN."""
    names = adult.schema.headerless
    return pd.read_csv(adult_file, names=names, skipinitialspace=True, na_values="?")


@pytest.fixture(scope="session")
def adult_model(adult, tmp_path_factory):
    x = adult.splits["train"].x
    members = centred(networks("linear", x.shape[1], 1), x)
    model = dr.Derandomize(dr.Hashing()).fit(members, [0.2, 0.35, 0.45], x)["hashing"]
    folder = tmp_path_factory.mktemp("adult") / "model"
    dr.save(model, folder, schema=adult.schema, strategy="hashing")
    return folder
