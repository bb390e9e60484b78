"""What a cell means to a trained model depends on that cell, and on no other."""

import csv
from datetime import date, datetime

import numpy as np
import pandas as pd
import pytest

from derand_torch.encoding.features import Buckets, Category, Levels, Ranks, Scalar
from derand_torch.encoding.schema import Schema
from derand_torch.encoding.target import Target
from derand_torch.errors import DerandError
from derand_torch.tables.options import ReadOptions
from derand_torch.tables.reader import read_table

pytestmark = pytest.mark.filterwarnings("ignore::derand_torch.errors.DerandWarning")

NUMBERS = [
    *("1.250", "1,250", "45.948", "-7.000", "512.25", "512,25", "750", "800", "0.125", "1.234,5", "1,234.5"),
    *("12%", "1.250%", "1.250 €", "$1,250", "1 250", "1e3", "", "?", 1.125, 17, True, None),
]
DATES = [
    *("03/04/2021", "25/12/2020", "12/25/2020", "03.04.2021", "3/4/55", "2021-04-03", "Apr 3, 2021", "44593"),
    *("2021-04-03T10:00:00+05:00", "2021-04-03 10:00", "", date(2021, 4, 3), datetime(2021, 4, 3, 10), 44593),
]
BOOLEANS = ["yes", "No", "TRUE", "0", "1.0", "1,0", "", True, False, 1, 0.0, None]
LEVELS = ["1.250", "1,250", "1250", "2,5", "750", "800", "01", "a", "A", "NA", "", "true", True, 1, 0.1, None]
KEYS = ["1.250", "1,250", "1.234.567", "2,5", "17", "17.0", "750", "800", "k-1", 17, 1.125, 2**60 + 1]
KNOWN = ["1.25", "1250", "2.5", "1", "0.1", "a"]
CASES = {
    "decimals": (Scalar("c", "number", 900, 500, 3.012, 1999.5), NUMBERS),
    "amounts": (Scalar("c", "number", 900, 500, 0, 90_000), NUMBERS),
    "ratios": (Scalar("c", "number", 1, 1, 0.5, 3), NUMBERS),
    "decimal commas": (Scalar("c", "number", 900, 500, 0, 2000, mark=","), NUMBERS),
    "ranks": (Ranks("c", "number", [0.1, 1.2, 2, 50, 1300], 3, 2000), NUMBERS),
    "buckets": (Buckets("c", [1, 2, 1000]), NUMBERS),
    "dates": (Scalar("c", "date", 18_700, 100, 18_000, 19_000), DATES),
    "day first": (Scalar("c", "date", 18_700, 100, 18_000, 19_000, day_first=True), DATES),
    "month first": (Scalar("c", "date", 18_700, 100, 18_000, 19_000, day_first=False), DATES),
    "booleans": (Scalar("c", "boolean", 0.5, 0.5, 0, 1), BOOLEANS),
    "category": (Category("c", KNOWN, flagged=True), LEVELS),
    "levels": (Levels("c", KNOWN), LEVELS),
    "exact levels": (Levels("c", [*KNOWN, None], exact=True), LEVELS),
    "keys": (None, KEYS),
}


def schema_of(*features, key=None):
    return Schema(Target("y", "binary"), list(features), key=key)


def table(cells, separator, path, **options):
    """A frame of these objects, or what the reader makes of them in a file."""
    if separator is None:
        return pd.DataFrame({"c": pd.Series(cells, dtype=object)})
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("n", "c"), *enumerate(cells)])
    return read_table(path, ReadOptions(separator=separator, **options))


def encoded(schema, frame):
    """Each row's features and key, or None if the rows are refused."""
    try:
        x, key = schema.encode(frame)
    except DerandError:
        return None
    return (x if key is None else key).tolist()


@pytest.mark.parametrize("separator", [None, ",", ";", "\t"])
@pytest.mark.parametrize("case", CASES)
def test_a_row_is_encoded_alike_alone_and_in_any_company(case, separator, tmp_path):
    feature, cells = CASES[case]
    schema = schema_of(feature) if feature else schema_of(key="c")
    alone = [encoded(schema, table([cell], separator, tmp_path / "t")) for cell in cells]
    random = np.random.default_rng(0)
    accepted = 0
    for _ in range(25):
        company = random.integers(len(cells), size=random.integers(2, 6))
        together = encoded(schema, table([cells[each] for each in company], separator, tmp_path / "t"))
        if together is not None:
            assert [[row] for row in together] == [alone[each] for each in company]
            accepted += 1
    assert accepted >= 8


@pytest.mark.parametrize("separator", [None, ",", "\t"])
@pytest.mark.parametrize("company", [[], ["512.25"], ["750"], ["1,234.5", "?"]])
def test_a_plain_number_is_the_number_that_python_reads(separator, company, tmp_path):
    schema = schema_of(Scalar.fit(pd.Series([3.012, 700.5, 1999.5], name="c")))
    found = encoded(schema, table(["1.250", *company], separator, tmp_path / "t"))
    assert found[:1] == encoded(schema, pd.DataFrame({"c": [1.25]}))
    assert schema.format_version == 1


@pytest.mark.parametrize(
    ("training", "type", "cell", "meant", "version"),
    [
        (["0,5", "1.999,5"], "number", "1.250", 1250, 3),
        (["0,5", "1.999,5"], "number", "1,250", 1.25, 3),
        (["0.5", "1999.5"], "number", "1.250", 1.25, 3),
        (["25/12/2020", "01/06/2021"], "date", "03/04/2021", date(2021, 4, 3), 1),
        (["12/25/2020", "06/01/2021"], "date", "03/04/2021", date(2021, 3, 4), 1),
        (["12.25.2020", "06.01.2021"], "date", "03.04.2021", date(2021, 3, 4), 3),
    ],
)
def test_how_training_wrote_a_column_is_saved(training, type, cell, meant, version, tmp_path):
    trained = schema_of(Scalar.fit(table(training, ";", tmp_path / "t").c, type))
    schema = Schema.from_json(trained.to_json())
    for separator in (None, ";"):
        found = schema.encode(table([cell], separator, tmp_path / "t"))[0]
        assert found.tolist() == encoded(schema, pd.DataFrame({"c": [meant]}))
    assert schema.format_version == version


@pytest.mark.parametrize(
    ("case", "cells", "option", "meant"),
    [
        ("decimals", ["1.250", "512,25"], {"decimal": ","}, [1250, 512.25]),
        ("decimal commas", ["1.250", "512.25"], {"decimal": "."}, [1.25, 512.25]),
        ("day first", ["03/04/2021", "12/25/2020"], {"day_first": False}, ["2021-03-04", "2020-12-25"]),
        ("dates", ["03/04/2021", "25/12/2020"], {"day_first": True}, ["2021-04-03", "2020-12-25"]),
        ("keys", ["1.250", "1.234.567"], {"decimal": ","}, [1250, 1234567]),
    ],
)
def test_a_file_that_writes_otherwise_than_training_needs_the_option(case, cells, option, meant, tmp_path):
    feature = CASES[case][0]
    schema = schema_of(feature) if feature else schema_of(key="c")
    with pytest.raises(DerandError, match=f"row 0.*dataset.{next(iter(option))}"):
        schema.encode(table(cells, ",", tmp_path / "t"))
    found = encoded(schema, table(cells, ",", tmp_path / "t", **option))
    assert found == schema.encode(pd.DataFrame({"c": meant}))[feature is None].tolist()


@pytest.mark.parametrize("kind", [Levels, lambda *fields: Category(*fields, flagged=True)])
@pytest.mark.parametrize(
    ("levels", "cells"),
    [
        (["False", "True"], pd.Series([0, 1])),
        (["False", "True"], pd.Series([0.0, 1.0], dtype="float32")),
        (["0", "1"], pd.Series([False, True])),
        (["0.1", "0.2"], pd.Series([0.1, 0.2], dtype="float32")),
        (["0.1", "0.2"], pd.Series([0.1, 0.2], dtype="float32").astype(float).astype("category")),
        (["0.10000000149011612", "0.20000000298023224"], pd.Series([0.1, 0.2])),
    ],
)
def test_a_category_is_the_same_in_any_type(kind, levels, cells):
    block, unknown = kind("c", levels).encode(cells)
    assert (block.tolist(), unknown.any()) == ([[1, 0, 0], [0, 1, 0]], False)
