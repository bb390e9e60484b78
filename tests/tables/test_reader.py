import csv
import gzip
import subprocess
import sys
from datetime import date

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from derand_torch.encoding.source import ReadOptions
from derand_torch.errors import DerandError, DerandWarning
from derand_torch.tables import reader
from derand_torch.tables.dates import parse_dates
from derand_torch.tables.reader import count_rows, read_chunks, read_table
from derand_torch.tables.values import to_numbers

quick = settings(derandomize=True, deadline=None, max_examples=60, database=None)
words = st.text("abé€ ,;|\"'\n0.", min_size=1, max_size=8).map(str.strip).filter(bool)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("reader") / "table.csv"


@quick
@given(
    st.lists(st.tuples(words, words, words), min_size=1, max_size=8),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["\n", "\r\n"]),
    st.lists(st.sampled_from([[], ["Report"], ["Made", "today"]]), max_size=3),
)
def test_cells_survive_any_saved_form(path, rows, separator, encoding, ending, titles):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=separator, lineterminator=ending).writerows([*titles, "xyz", *rows])
    assert list(read_table(path, expected=["x"]).itertuples(index=False, name=None)) == rows


@quick
@given(
    st.lists(st.integers(-(10**12), 10**12), min_size=1, max_size=6),
    st.sampled_from([("", "."), (",", "."), ("'", "."), ("", ","), (".", ","), (" ", ",")]),
    st.sampled_from([0, 2, 3]),
)
def test_numbers_are_read_right_or_refused(path, numbers, marks, places):
    values = [number / 10**places for number in numbers]
    texts = [f"{value:,.{places}f}".translate({44: marks[0], 46: marks[1]}) for value in values]
    path.write_text("name;amount\n" + "".join(f"a;{text}\n" for text in texts))
    assert to_numbers(read_table(path, ReadOptions(decimal=marks[1])).amount).tolist() == values
    try:
        assert to_numbers(read_table(path).amount).tolist() == values
    except DerandError as error:
        assert "dataset.decimal" in str(error)


@quick
@given(
    st.lists(st.dates(date(1900, 1, 1), date(2200, 1, 1)), min_size=1, max_size=5),
    st.sampled_from(["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d %B %Y", "%d-%b-%Y"]),
)
def test_dates_are_read_right_or_refused(path, dates, layout):
    path.write_text("name,day\n" + "".join(f"a,{day:{layout}}\n" for day in dates))
    days = [(day - date(1970, 1, 1)).days for day in dates]
    assert parse_dates(read_table(path, ReadOptions(day_first=layout[1] == "d")).day)[0].tolist() == days
    try:
        assert parse_dates(read_table(path).day)[0].tolist() == days
    except DerandError as error:
        assert "--day-first" in str(error)


@quick
@given(st.binary(max_size=60) | st.text('a1,;"\n\r ', max_size=30).map(str.encode))
@pytest.mark.filterwarnings("ignore::derand_torch.errors.DerandWarning")
def test_any_bytes_give_a_table_or_one_line(path, content):
    path.write_bytes(content)
    try:
        assert len(read_table(path))
    except DerandError as error:
        assert "\n" not in str(error)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"a,b\n\n", "no data rows"),
        (b"a,b\n1,2\n1,2,3\n4,5\n", "Row 3 .* has 3 cells"),
        (b'a,b\n1,2\n3,"x\n4,5\n', "Line 3 .* quote"),
        (b"a,b\n1,2\na,b\n", "Row 3 .* repeats the header"),
        (b"a,b,c\nx,y,2\nTotal,,2\n", "Row 3 .* total"),
        (b"a,b\n\xc3\xa9,\xe9\n", "dataset.encoding"),
        (gzip.compress(b"a,b\n1,2\n" * 99, mtime=0)[:-9], "damaged"),
        (b"PAR1 and no more", "damaged"),
        (b"PK\x03\x04 and no more", "damaged"),
        (b"\xd0\xcf\x11\xe0" + bytes(20), "Save it as CSV"),
    ],
)
def test_bad_files_are_named(path, content, message):
    path.write_bytes(content)
    with pytest.raises(DerandError, match=message):
        read_table(path, expected=["a"])


def test_an_absent_file_is_named(tmp_path):
    with pytest.raises(DerandError, match=r"no file .*absent\.csv"):
        read_table(tmp_path / "absent.csv")


def test_short_rows_are_kept_and_counted(path):
    path.write_text("a,b,c\n1,2,3\n4,5\n6,7,8\n")
    with pytest.warns(DerandWarning, match="1, from row 3"):
        assert read_table(path).c.tolist() == ["3", "", "8"]


def test_the_form_is_judged_once_for_all_chunks(path, monkeypatch):
    monkeypatch.setattr(reader, "CHUNK_CELLS", 4)
    path.write_bytes("n;word\n0,5;a\n2;b\n\n1.250;c\n1,250;é\n".encode("cp1252"))
    first, second = read_chunks(path)
    assert (list(first.index), list(second.index)) == ([0, 1], [2, 3])
    assert to_numbers(second.n).tolist() == [1250, 1.25]
    assert second.word.tolist() == ["c", "é"]


def test_options_override_detection(path):
    path.write_bytes("x:y\nимя:b\nда:2\n".encode("cp1251"))
    table = read_table(path, ReadOptions(separator=":", encoding="cp1251", header_row=2))
    assert table.to_dict("list") == {"имя": ["да"], "b": ["2"]}


@pytest.mark.parametrize(
    "setting",
    [{"separator": "ab"}, {"decimal": "x"}, {"encoding": "x"}, {"header_row": 0}, {"day_first": "x"}],
)
def test_a_bad_option_is_named(setting):
    with pytest.raises(DerandError, match=f"dataset.{next(iter(setting))}"):
        ReadOptions(**setting)


def test_like_sheets_need_a_choice(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "book.xlsx") as book:
        for name in ("May", "June"):
            pd.DataFrame({"month": [name], "n": [1]}).to_excel(book, sheet_name=name, index=False)
    with pytest.raises(DerandError, match=r"dataset\.sheet"):
        read_table(path)
    assert read_table(path, ReadOptions(sheet="june")).month.tolist() == ["June"]
    assert read_table(path, ReadOptions(sheet=1)).month.tolist() == ["May"]


def test_parquet_keeps_its_types_and_states_its_length(loans, tmp_path):
    loans.to_parquet(path := tmp_path / "loans.parquet")
    assert [read_table(path)[name].dtype.kind for name in ("income", "visits", "joined")] == ["f", "i", "M"]
    assert count_rows(path) == len(loans)


def test_reading_imports_nothing_heavy():
    heavy = "{'torch', 'scipy', 'sklearn', 'pooch', 'openpyxl', 'sentence_transformers'}"
    ours = "derand_torch.tables.reader, derand_torch.encoding.features"
    code = f"import sys, {ours}; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
