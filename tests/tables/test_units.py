"""Numbers whose unit only training can tell."""

import warnings

import pandas as pd
import pytest

from derand_torch.errors import DerandWarning
from derand_torch.tables.reader import read_table
from derand_torch.tables.values import numbers_as_trained, parse_numbers


@pytest.mark.parametrize("separator", ["\t", ";"])
@pytest.mark.parametrize(("span", "expected"), [((4e3, 9e4), [53004, 7120]), ((4, 90), [53.004, 7.12])])
def test_the_trained_range_settles_a_point_unless_cells_are_parted_by_commas(
    tmp_path, separator, span, expected
):
    (path := tmp_path / "rows.csv").write_text(
        f"income{separator}town\n53.004{separator}a\n7.120{separator}b\n"
    )
    assert numbers_as_trained(read_table(path).income, span)[0].tolist() == expected


def test_a_point_among_commas_is_decimal_and_a_doubt_is_stated(tmp_path):
    (path := tmp_path / "rows.csv").write_text("income,town\n53.004,a\n")
    with pytest.warns(DerandWarning, match=r"53\.004, which is far below the range of training.*--decimal"):
        assert numbers_as_trained(read_table(path).income, (4e3, 9e4))[0].tolist() == [53.004]


@pytest.mark.parametrize(("cells", "span"), [(["53.7%", "12%"], (0, 60)), (["53.7", "41", "12%"], None)])
def test_percent_signs_among_plain_percentages_get_a_warning(cells, span):
    with pytest.warns(DerandWarning, match="'rate' has percent signs"):
        parse_numbers(pd.Series(cells, name="rate"), span)


@pytest.mark.parametrize(
    ("cells", "span"), [(["1%"], (0, 0.6)), (["80%"], (0.2, 2.5)), (["0.5", "12%"], None)]
)
def test_percent_signs_among_shares_get_none(cells, span):
    with warnings.catch_warnings(action="error"):
        assert parse_numbers(pd.Series(cells), span)[0][-1] < 1
