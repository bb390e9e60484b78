"""The shortcut for a few rows gives the features, warnings and errors of the general reading."""

import warnings

import numpy as np
import pandas as pd
import pytest

from derand_torch.encoding import small_batches
from derand_torch.encoding.features import Category, Levels, Scalar
from derand_torch.encoding.schema import Schema
from derand_torch.encoding.target import Target
from derand_torch.errors import DerandError
from derand_torch.tables.text import UNCALCULATED
from derand_torch.tables.values import parse_numbers

LEVELS = [
    "a",
    "A",
    "New York",
    "NA",
    "?",
    "1",
    "01",
    "1.0",
    "17",
    "-3",
    "1,000",
    "1.250",
    "True",
    "None",
    "é",
]
OTHERS = [" a", "new  york", "unseen", "", "nan", "17,0", "1.000", "2,5", "e\u0301", UNCALCULATED, b"a"]
NUMBERS = [1, 17, -3, 1000, 2**70, 1.0, 1.25, True, np.int8(1)]
ODD_NUMBERS = [np.nan, np.inf, 1e15, -0.0, "?", "x", "7"]
GAPS = [None, np.nan, pd.NA, pd.NaT]
DTYPES = [object, None, "category", "string[python]", "string[pyarrow]", "Int64", "float32"]


def some(random, values, most):
    return [values[place] for place in random.integers(len(values), size=random.integers(most + 1))]


def outcome(schema, frame):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = schema.encode(frame)[0].tolist()
        except DerandError as error:
            result = str(error)
    return result, [str(each.message) for each in caught]


def assert_alike_without_the_shortcut(schema, frames, monkeypatch):
    found = {name: name for name in schema.inputs}
    assert sum(bool(small_batches.ordinary_blocks(schema.features, frame, found)) for frame in frames) > 10
    outcomes = [outcome(schema, frame) for frame in frames]
    assert any(warned for _, warned in outcomes)
    monkeypatch.setattr(small_batches, "FEW_ROWS", 0)
    assert outcomes == [outcome(schema, frame) for frame in frames]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("kind", [Category, Levels])
def test_categories(kind, seed, monkeypatch):
    random = np.random.default_rng(seed)
    levels = random.permutation(LEVELS)[:10].tolist()
    feature = Levels("c", levels) if kind is Levels else Category("c", levels, flagged=bool(seed % 2))
    schema = Schema(Target("y", "binary", [0, 1], {"0": 0, "1": 1}), [feature])
    frames = []
    while len(frames) < 150:
        pools = [(levels, 2), (GAPS, 1), (NUMBERS, 1), (OTHERS, 1)]
        cells = [cell for pool in pools if random.random() < 0.6 for cell in some(random, *pool)]
        try:
            frames.append(pd.Series(cells, dtype=DTYPES[random.integers(len(DTYPES))]).to_frame("c"))
        except (TypeError, ValueError, OverflowError):
            continue  # the type cannot hold these cells

    assert_alike_without_the_shortcut(schema, frames, monkeypatch)


@pytest.mark.parametrize("seed", range(5))
def test_numbers(seed, monkeypatch):
    random = np.random.default_rng(seed)
    sizes, centres = 10.0 ** random.integers(-3, 9, size=(2, 12))
    table = pd.DataFrame(random.normal(centres, sizes, (60, 12))).add_prefix("x")
    table = table.assign(whole=random.integers(2**60, size=60), flag=table["x0"] > centres[0], constant=0.1)
    table["count"] = random.integers(9, size=60)
    table = table.astype({"x1": "float32", "x2": "Float64", "x3": str, "x5": object, "x6": "category"})
    table.loc[::9, "x4"] = np.nan
    features = [Scalar.fit(column[:40]) for _, column in table.items()]
    schema = Schema(Target("y", "binary", [0, 1], {"0": 0, "1": 1}), features)
    frames = [table.sample(random.integers(4), random_state=random).iloc[:, ::-1].copy() for _ in range(60)]
    for frame in frames[::2]:
        frame[random.choice(table.columns)] = ODD_NUMBERS[random.integers(len(ODD_NUMBERS))]

    assert_alike_without_the_shortcut(schema, frames, monkeypatch)


@pytest.mark.parametrize("dtype", ["bool", "int8", "int64", "uint64", "float32", "float64"])
def test_numpys_numbers_are_read_as_arrows_are(dtype):
    column = pd.Series(np.random.default_rng(0).integers(2**62, size=50) >> np.arange(50)).astype(dtype)
    expected = parse_numbers(column.astype(f"{dtype}[pyarrow]"))
    assert all(map(np.array_equal, parse_numbers(column), expected))
