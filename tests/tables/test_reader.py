import bz2
import csv
import gzip
import io
import lzma
import os
import subprocess
import sys
import zipfile
from datetime import date

import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from derand_torch.errors import DerandError, DerandWarning
from derand_torch.tables import delimited, reader
from derand_torch.tables.dates import parse_dates
from derand_torch.tables.options import ReadOptions
from derand_torch.tables.reader import count_rows, read_chunks, read_table
from derand_torch.tables.values import to_numbers

pytestmark = pytest.mark.filterwarnings("ignore::derand_torch.errors.DerandWarning")
quick = settings(derandomize=True, deadline=None, max_examples=60, database=None)
words = st.text("abé€ ,;|\"'\n0.", min_size=1, max_size=8).map(str.strip).filter(bool)


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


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
        (b"\xef\xbb\xbfa,b\n" + "1,é\n".encode() * 300_000 + b"2,\xe9\n", "dataset.encoding"),
        (gzip.compress(b"a,b\n1,2\n" * 99, mtime=0)[:-9], "damaged"),
        (b"PAR1 and no more", "damaged"),
        (b"PK\x03\x04 and no more", "damaged"),
        (b"\xd0\xcf\x11\xe0" + bytes(20), "is an xls workbook"),
        (b"% made up\n\n@RELATION r\n@attribute a numeric\n@data\n1\n", "is an ARFF file"),
        (gzip.compress(b'[\n {"a": 1, "b": 2}\n]'), "is a JSON file"),
        (bz2.compress(b"a,b\n1,2\n"), "compressed with bzip2"),
        (lzma.compress(b"a,b\n1,2\n"), "compressed with xz"),
        (zipped({"may.csv": "a\n1\n", "june.csv": "a\n2\n"}), "zip archive of 2 files"),
        (zipped({"mimetype": "application/vnd.oasis.opendocument.spreadsheet"}), "OpenDocument"),
        (b"a b c\n" + b"1 2 3\n" * 300 + b"1  3\n", "Row 302 .* lacks a cell"),
        (b"a,b\n" + b"1,2\n" * 20 + b"3,Ann\0\n", "Line 22 .* NUL"),
        (b"a,b\n1,Ann\0\n", "NUL"),
        (b'a\tb\n1\t"good\n2\tok\n3\ta 55" TV\n', "Line 2 .* takes in the next line"),
        (b'a\tb\n0\tok\n1\t"good\n3\ta TV of 55"\n', "Line 3 .* takes in the next line"),
        (b'a,b,c\n1,"good,x\n2,ok,y\n3,a 55" TV,z\n', "Line 2 .* takes in the next line"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named(path, content, message):
    path.write_bytes(content)
    with pytest.raises(DerandError, match=message):
        read_table(path, expected=["a"])


@pytest.mark.parametrize("write", ["to_csv", "to_parquet", "to_excel"])
def test_the_only_file_of_a_zip_archive_is_read(loans, path, write):
    getattr(loans, write)(buffer := io.BytesIO(), index=False)
    path.write_bytes(zipped({"data/": "", "data/loans": buffer.getvalue(), "__MACOSX/data/._loans": "x"}))
    assert to_numbers(read_table(path).income).tolist() == loans.income.tolist()


@pytest.mark.parametrize(
    ("text", "expected", "table"),
    [
        ('a b c\n 1  2,5 "New York"\n', ["a"], {"a": ["1"], "b": ["2,5"], "c": ["New York"]}),
        ("a b c \n1 2 3\n", [], {"a": ["1"], "b": ["2"], "c": ["3"]}),
        ("day of birth\n25 Jan 2024\n", ["day of birth"], {"day of birth": ["25 Jan 2024"]}),
        ("a b,c d\n1 2,3 4\n", [], {"a b": ["1 2"], "c d": ["3 4"]}),
    ],
)
def test_spaces_part_cells_where_nothing_else_does(path, text, expected, table):
    path.write_text(text)
    read = read_table(path, expected=expected)
    assert read.loc[:, ~read.columns.str.startswith("Unnamed")].to_dict("list") == table


def test_an_absent_file_is_named(tmp_path):
    with pytest.raises(DerandError, match=r"no file .*absent\.csv"):
        read_table(tmp_path / "absent.csv")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_or_a_device_is_named(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path / "pipe", os.devnull):
        with pytest.raises(DerandError, match="is a pipe or a device"):
            read_table(path)


@pytest.mark.parametrize("rows_above", [0, 300])
def test_a_huge_cell_is_named(path, rows_above):
    path.write_text("a,b\n" + "1,2\n" * rows_above + "1," + "x" * (delimited.CELL_CHARACTERS + 1))
    with pytest.raises(DerandError, match=f"Line {rows_above + 2} .* cell of over 16,777,216"):
        read_table(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_an_encoding_is_found_and_named_unless_it_is_utf_8(path, encoding, recwarn):
    path.write_bytes("price,unit\n21,€\n".encode(encoding))
    assert read_table(path).to_dict("list") == {"price": ["21"], "unit": ["€"]}
    said = [str(warning.message) for warning in recwarn if warning.category is DerandWarning]
    assert [f"is read as {encoding}" in message for message in said] == [True] * ("utf-8" not in encoding)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_its_mark_is_read(path, encoding):
    path.write_bytes("a,b\n1,é\n".encode(encoding))
    with pytest.warns(DerandWarning, match=f"read as {encoding}"):
        assert read_table(path).b.tolist() == ["é"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("padding", [59, 500])
def test_an_accent_far_down_is_read(path, encoding, padding, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK", 64)
    path.write_bytes(f"a,b\n{'x' * padding}ab,1\n{'x' * 63}é,2\n3,4".encode(encoding))
    assert read_table(path).a[1][-2:] == "xé"


def test_a_well_formed_quote_over_rows_draws_a_warning_and_a_long_note_does_not(path, recwarn):
    path.write_text('a,b,c\n1,2,"one\ntwo"\n')
    assert (read_table(path).c.tolist(), len(recwarn)) == (["one\ntwo"], 0)
    path.write_text('a,b,c\n1,2,"good\n3,4,55"\n')
    with pytest.warns(DerandWarning, match="Line 2 .* takes in the next line"):
        read_table(path)


@pytest.mark.parametrize(
    ("text", "message"), [("a,b\n1,2\n,\n3,4\n", "1, from row 3"), ("a\n\n1\n\n\n3\n\n", "2, from row 4")]
)
def test_blank_rows_between_data_rows_are_counted(path, text, message):
    path.write_text(text)
    with pytest.warns(DerandWarning, match=f"blank rows .*{message}"):
        assert read_table(path).a.tolist() == ["1", "3"]


@pytest.mark.parametrize(("titles", "separator"), [(50, ","), (260, ";")])
def test_a_header_far_down_is_found_by_the_option_that_is_named(path, titles, separator):
    path.write_text("a note\n" * titles + f"x{separator}y\n1{separator}2\n")
    with pytest.raises(DerandError, match=r"first 50 rows; if it is lower, set dataset\.header_row"):
        read_table(path, expected=["y"])
    assert read_table(path, ReadOptions(header_row=titles + 1), expected=["y"]).y.tolist() == ["2"]


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        ([" $-   ", " $46,552.00 ", " $(1.50)"], [0, 46552, -1.5]),
        (["- €", "1.234,50 €"], [0, 1234.5]),
        (["R$ 1.234,56", "-R$ 2,00"], [1234.56, -2]),
        (["1 200 kr", "kr. 1.234,-", "99,50 zł"], [1200, 1234, 99.5]),
        (["US$12", "₩1,200.5"], [12, 1200.5]),
        (["750", "800", "1.250", "12.345"], [750, 800, 1250, 12345]),
    ],
)
def test_money_is_a_number(path, cells, numbers):
    path.write_text("a;b\n" + "".join(f"x;{cell}\n" for cell in cells), "utf-8")
    assert to_numbers(read_table(path).b).tolist() == numbers


def test_a_point_among_commas_stays_decimal_beside_whole_numbers(path):
    path.write_text("a,b\nx,750\nx,-999\nx,1.250\n")
    assert to_numbers(read_table(path).b).tolist() == [750, -999, 1.25]


@pytest.mark.parametrize("text", ["2024-03", "03/2024", "Mar 2024", "2024/03", "1-Mar-24", "March 1, 24"])
def test_a_month_is_its_first_day(text):
    assert parse_dates(pd.Series([text]))[0].tolist() == [(date(2024, 3, 1) - date(1970, 1, 1)).days]


@pytest.mark.parametrize(
    ("part", "damage"),
    [
        ("sheet1.xml", lambda xml: xml[:-40]),
        ("sheet1.xml", lambda xml: xml.replace(b"<v>7", b"<v>x")),
        ("workbook.xml", lambda xml: xml[:50]),
    ],
)
def test_a_broken_workbook_is_named(tmp_path, part, damage):
    pd.DataFrame({"a": [7], "b": [8]}).to_excel(tmp_path / "whole.xlsx", index=False)
    with (
        zipfile.ZipFile(tmp_path / "whole.xlsx") as whole,
        zipfile.ZipFile(tmp_path / "b.xlsx", "w") as broken,
    ):
        for name in whole.namelist():
            broken.writestr(name, damage(whole.read(name)) if name.endswith(part) else whole.read(name))
    with pytest.raises(DerandError, match="is damaged"):
        read_table(tmp_path / "b.xlsx")


def test_a_formula_without_a_result_is_named_where_it_is_used(tmp_path):
    book = openpyxl.Workbook()
    for row in (["a", "b", "c"], [1, None, "=A2*2"], [2, 5, 4], [3, "=A4", 6]):
        book.active.append(row)
    book.active["B2"].number_format = "0.00"
    book.save(path := tmp_path / "book.xlsx")
    table = read_table(path)
    assert to_numbers(table.a).tolist() == [1, 2, 3]
    for name, row in (("b", 2), ("c", 0)):
        with pytest.raises(
            DerandError, match=f"'{name}' has a formula that was never calculated, in row {row}"
        ):
            to_numbers(table[name])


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
    [{"separator": "ab"}, {"decimal": "x"}, {"encoding": "x"}, {"header_row": -1}, {"day_first": "x"}],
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
    heavy = "{'torch', 'scipy', 'sklearn', 'pooch', 'openpyxl', 'bs4', 'sentence_transformers'}"
    ours = "derand_torch.tables.reader, derand_torch.encoding.features"
    code = f"import sys, {ours}; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
