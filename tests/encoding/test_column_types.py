"""A column's reading comes from that column and from training, and yields to the user's word."""

import json
import re
import shlex
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import labels_and_groups

from derand_torch.app.tasks import Custom, HistogramMatching
from derand_torch.datasets import EMBEDDED
from derand_torch.encoding.column_types import infer_feature
from derand_torch.encoding.features import Category
from derand_torch.encoding.prepare import prepare
from derand_torch.encoding.schema import Schema
from derand_torch.encoding.source import table_source
from derand_torch.errors import DerandError, DerandWarning
from derand_torch.tables.download import local_file
from derand_torch.tables.options import ReadOptions

pytestmark = pytest.mark.filterwarnings("error::derand_torch.errors.DerandWarning")
APPLICANT = pd.DataFrame({"rate": [0.1], "ratio": [1.125], "born": [pd.Timestamp("1955-03-14")]})


@pytest.fixture
def people():
    random = np.random.default_rng(0)
    columns = {"x": random.normal(size=90).round(2), "sex": random.choice(["F", "M"], 90)}
    return pd.DataFrame(columns | {"repaid": random.choice(["no", "yes"], 90)})


@pytest.fixture(scope="module")
def schema(tmp_path_factory):
    """Trained on columns like the applicant's."""
    columns = {
        "rate": [f"{rate:.1f}%" for rate in np.linspace(5, 25, 60)],
        "ratio": np.linspace(0.5, 3, 60).round(3),
        "born": pd.date_range("1935-01-01", "2000-01-01", 60).date,
        "repaid": np.resize(["no", "yes"], 60),
    }
    pd.DataFrame(columns).to_csv(path := tmp_path_factory.mktemp("trained") / "loans.csv", index=False)
    return prepare(table_source(path, "repaid"), seed=0).schema


def advice(message, key):
    """The setting that a message offers, as a shell passes it on."""
    return shlex.split(re.search(rf"'dataset\.{key}=.*?[\]}}]'", str(message))[0])[0]


def refusal(build, *arguments, **settings):
    with pytest.raises(DerandError) as caught:
        build(*arguments, **settings)
    return str(caught.value)


def reloaded(data):
    return Schema.from_json(json.loads(json.dumps(data.schema.to_json())))


def encoded(schema, path, **options):
    return schema.encode(next(schema.read(path, ReadOptions(**options))))[0]


def cycle(*values):
    return np.resize(values, 90)


@pytest.mark.parametrize(
    "text",
    [
        'rate,ratio,born,products\n10%,1.125,1955-03-14,"1,2"',
        "rate;ratio;born;app\n10%;1,125;1955-03-14;2.1",
        'rate,ratio,born\n10%,"1,125",1955-03-14',
        "rate\tratio\tborn\tfee\n10%\t1.125\t1955-03-14\t1.234,50",
        "rate,ratio,born\n10%,1.125,3/14/55",
        "rate,ratio,born\n10%,1.125,14-Mar-55",
        "rate,ratio,born\n10%,1.125,14.03.55 00:00",
    ],
)
def test_a_cell_is_read_by_its_own_column_and_by_training(schema, tmp_path, text):
    (path := tmp_path / "new.csv").write_text(text)
    assert torch.equal(encoded(schema, path), schema.encode(APPLICANT)[0])


def test_another_column_does_not_settle_a_dates_order(schema, tmp_path):
    (path := tmp_path / "new.csv").write_text("rate,ratio,born,seen\n10%,1,03/04/1955,25/12/2020")
    with pytest.raises(DerandError, match="--day-first"):
        encoded(schema, path)
    meant = APPLICANT.assign(ratio=1, born="1955-03-04")
    assert torch.equal(encoded(schema, path, day_first=False), schema.encode(meant)[0])


def test_a_two_digit_year_lies_in_the_century_of_training(schema, build, people):
    early = [schema.encode(APPLICANT.assign(born=born))[0] for born in ("3/14/36", "1936-03-14")]
    assert torch.equal(*early)
    data = build(people.assign(due=cycle("1/25/55", "1/25/30")))
    (note,) = data.notes
    assert "two-digit years, and is read as a date from 1955-01-25 to 2030-01-25, month first" in note


@pytest.mark.parametrize("change", [{"rate": 10}, {"ratio": -1125}, {"born": "2255-03-14"}])
def test_a_value_far_from_training_draws_a_warning(schema, change):
    with pytest.warns(DerandWarning, match=f"far outside the range of training.*1 in '{next(iter(change))}'"):
        schema.encode(APPLICANT.assign(**change))


def test_the_first_sheet_with_the_inputs_is_decided(schema, tmp_path):
    with pd.ExcelWriter(path := tmp_path / "book.xlsx") as book:
        APPLICANT[["rate", "born"]].to_excel(book, sheet_name="Summary", index=False)
        APPLICANT.to_excel(book, sheet_name="New", index=False)
        APPLICANT.assign(ratio=3, repaid="no").to_excel(book, sheet_name="History", index=False)
    with pytest.warns(DerandWarning, match=r"\['New', 'History'\]. Only 'New' is read.*--sheet"):
        assert torch.equal(encoded(schema, path), schema.encode(APPLICANT)[0])
    assert next(schema.read(path, ReadOptions(sheet="History"))).ratio.tolist() == ["3"]
    assert next(schema.read(path, labelled=True)).repaid.tolist() == ["no"]


@pytest.mark.parametrize(("form", "spelling"), [("xlsx", "{} €"), ("xlsx", "{}"), ("csv", "R$ {}")])
def test_a_point_that_may_part_thousands_is_asked_about(build, people, tmp_path, form, spelling):
    table = people.assign(salary=cycle(spelling.format("45.948"), spelling.format("4.101")))
    (table.to_excel if form == "xlsx" else table.to_csv)(path := tmp_path / f"table.{form}", index=False)
    assert "dataset.decimal" in refusal(build, path)
    data = build(path, "dataset.decimal=comma")
    assert data.summary[-1][2] == f"number from 4101 to 45948; {spelling.format('45.948')!r} is 45948"
    test = data.splits["test"]
    assert torch.equal(encoded(data.schema, path)[data.positions["test"]], test.x)


@pytest.mark.parametrize("codes", [("3.1", "3.10", "beta"), ("01", "1", "001"), ("250", "250.0", "V45")])
def test_categories_stay_as_typed(build, people, codes):
    schema = reloaded(build(people.assign(code=cycle(*codes))))
    assert (set(schema.features[0].levels), schema.format_version) == (set(codes), 2)
    for code in codes:
        x = schema.encode(people[:1].assign(code=code))[0]
        assert schema.feature_names[x[0, :3].argmax()] == f"code={code}"


def test_a_code_finds_its_level_with_or_without_its_zeros():
    assert Category("zip", ["02134", "10001"], False).encode(pd.Series([2134]))[0].tolist() == [[1, 0]]
    assert Category("zip", ["2134", "10001"], False).encode(pd.Series(["02134"]))[0].tolist() == [[1, 0]]


@pytest.mark.parametrize(
    ("labels", "positive", "classes", "version"),
    [
        (("01", "02"), "01", ["02", "01"], 2),
        (("1.10", "1.1"), "1.10", ["1.1", "1.10"], 2),
        (("0.0", "1.0"), "true", [0, 1], 1),
        (("1", "2"), "2.0", [1, 2], 1),
        (("Y", "yes", "no", "N"), None, ["no", "yes"], 1),
        (("TRUE", "1", "t", "false", "0"), None, [False, True], 1),
        (("Y", "yes", "no", "N"), "no", ["yes", "no"], 1),
        (("T", "F", "N"), None, ["F", "N", "T"], 1),
        (("0", "1", "2", "3"), "[1,2,3]", ["0", "1 or 2 or 3"], 1),
        (("paid", "late", "lost", "open"), "[LATE,lost]", ["open or paid", "late or lost"], 1),
    ],
)
def test_labels_form_the_classes_that_were_meant(build, people, labels, positive, classes, version):
    data = build(people.assign(repaid=cycle(*labels)), *[f"dataset.positive={positive}"] * bool(positive))
    assert (reloaded(data).classes, data.schema.format_version) == (classes, version)


@pytest.mark.parametrize(
    ("labels", "positive", "y"),
    [(("Y", "no", "yes", "N"), None, [1, 0, 1, 0]), ((0, 1, 2, 3), [1, 3], [0, 1, 0, 1])],
)
def test_every_positive_label_counts(build, people, labels, positive, y):
    people["repaid"] = cycle(*labels)
    assert labels_and_groups(build(people, positive=positive).schema, people[:4])[0].tolist() == y


@pytest.mark.parametrize(
    ("values", "guess", "stated"),
    [
        (("02134", "10001", "00501"), "category", "number"),
        (("007", "12", "130"), "category", "number"),
        (("1.2.10", "1.3.11", "2.1.12"), "category", "date"),
        (("20240105", "20240301"), "number", "date"),
        (("1", "2", "3"), "number", "category"),
        (("2024-01", "2024-02"), "date", "category"),
        (("yes", "yes"), "category", "boolean"),
    ],
)
def test_a_stated_type_overrules_the_guess(build, people, values, guess, stated):
    people["Code"] = cycle(*values)
    assert build(people).schema.input_types["Code"] == guess
    assert reloaded(build(people, f"dataset.types={{code:{stated}}}")).input_types["Code"] == stated


@pytest.mark.parametrize(
    ("types", "message"),
    [
        ({"x": "catgory"}, "Did you mean 'category'"),
        ({"z": "number"}, "no column 'z'"),
        ("x", "{zip:category}"),
    ],
)
def test_a_wrong_type_is_named(build, people, types, message):
    assert message in refusal(build, people, types=types)


@pytest.mark.parametrize(("name", "odd"), [("zip", "43113-1234"), ("Größe (cm)", "K1A 0B1")])
def test_codes_among_numbers_train_as_advised(build, people, name, odd):
    people[name] = [odd, *map(str, range(40_000, 40_089))]
    data = build(people, advice(refusal(build, people), "types"))
    assert data.schema.input_types[name] == "category"


@pytest.mark.parametrize(
    ("values", "words"),
    [
        (np.arange(90) / 7, ["Waived"]),
        (np.arange(90) / 7, ["#DIV/0!", "not, yet", "ungeprüft"]),
        (pd.date_range("2020-01-01", periods=90).astype(str), ["TBD"]),
    ],
)
def test_words_among_values_train_as_advised_and_are_remembered(build, people, values, words):
    table = people.assign(fee=[*words, *values[len(words) :]])
    data = build(table, advice(refusal(build, table), "missing"))
    blank = table.assign(fee=table.fee.mask(table.index < len(words)))
    assert data.digest == build(blank).digest
    with warnings.catch_warnings(action="ignore"):
        assert torch.equal(reloaded(data).encode(table)[0], data.schema.encode(blank)[0])
    assert data.schema.format_version == 2


def test_a_number_can_mean_missing(build, people):
    schema = build(people.assign(x=cycle(1.5, 2.5, -999.0)), "dataset.missing=[-999]").schema
    assert schema.encode(people[:2].assign(x=[-999, 2]))[0][:, 1].tolist() == [1, 0]


@pytest.mark.parametrize(("usual", "rare"), [(("0", "1", "2"), "3+"), (("0", "1"), "<5")])
def test_a_type_does_not_depend_on_the_seed(build, people, usual, rare):
    people["kids"] = [*cycle(*usual)[1:], rare]
    runs = [build(people, seed=seed) for seed in range(4)]
    assert {data.schema.input_types["kids"] for data in runs} == {"category"}
    assert build(people, advice(runs[0].notes[0], "missing")).schema.input_types["kids"] != "category"


def test_a_frame_needs_no_file():
    columns = {"a": [1.5, None, 3.0], "b": ["x", "x", None], "c": [True, None, False], "d": [None] * 3}
    features = [infer_feature(column) for _, column in pd.DataFrame(columns).items()]
    assert [getattr(feature, "type", feature) for feature in features] == [
        "number",
        "category",
        "boolean",
        "empty",
    ]


@pytest.mark.parametrize(("name", "low"), [("member_nbr", 0), ("member", 10**6), ("customerId", 0)])
def test_an_id_that_repeats_draws_a_warning_and_round_amounts_do_not(build, make_loans, name, low):
    random = np.random.default_rng(0)
    ids = random.choice(low + random.integers(100 * low + 300, size=300), 600)
    table = make_loans(600).assign(price=random.integers(50, 900, 600) * 10_000, **{name: ids})
    (note,) = build(table).notes
    assert re.match(f"Column '{name}' .* may be an id", note)
    assert build(table, drop=[name]).notes == []


@pytest.mark.parametrize(("name", "drop"), [("x", []), ("x", ["x"]), ("repaid", [])])
def test_equal_copies_are_one_column(build, people, name, drop):
    data = build(pd.concat([people, people[name]], axis=1), drop=drop)
    assert (data.digest, data.notes) == (build(people, drop=drop).digest, build(people, drop=drop).notes)


def test_unequal_copies_get_names_of_their_own(build, people):
    with pytest.warns(DerandWarning, match="named 'x' that differ. The later one is named 'x.1'"):
        assert build(pd.concat([people, people.x * 2], axis=1)).schema.inputs == ["x", "x.1"]


@pytest.mark.parametrize(("target", "row"), [("y", 0), ("3", 0), ("3", 40), ("3", 80)])
def test_a_file_without_a_header_trains_as_advised(build, people, tmp_path, target, row):
    people["x"] = np.where(people.index % 41 == row % 41, 3, 7 + people.index)
    people.to_csv(path := tmp_path / "bare.csv", index=False, header=False)
    assert "dataset.header_row=0" in refusal(build, path, target=target, groups=["2"])
    data = build(path, "dataset.header_row=0", "dataset.target=3", "dataset.groups=[2]")
    assert data.digest == build(people).digest
    schema = reloaded(data)
    assert torch.equal(encoded(schema, path), build(people).schema.encode(people)[0])
    people[["x"]].to_csv(path, index=False, header=False)
    with pytest.raises(DerandError, match="--header-row 0"):
        encoded(schema, path)
    assert (len(encoded(schema, path, header_row=0)), schema.format_version) == (90, 2)


def test_published_files_train_as_advised(build):
    adult = EMBEDDED / "adult.data.gz"
    assert "dataset.header_row=0" in refusal(build, adult, target="15", groups=["10"])
    data = build(adult, "dataset.header_row=0", "dataset.positive=>50K", target="15", groups=["10"])
    assert sum(int(split.labels.y.sum()) for split in data.splits.values()) == 7_841
    crime = local_file("communities.data") or pytest.skip("DERAND_DATA_DIR lacks communities.data")
    settings = {
        "target": "128",
        "groups": [],
        "task": Custom(name="", constraints=[], objective="squared_error()"),
    }
    assert "dataset.header_row=0" in refusal(build, crime, **settings)
    assert sum(len(split) for split in build(crime, header_row=0, **settings).splits.values()) == 1_994


@pytest.mark.parametrize("blank", ["", "?"])
def test_rows_without_a_label_are_left_out_as_advised(build, people, blank):
    people.loc[[3, 50], "repaid"] = blank
    assert "dataset.skip_unlabelled=true" in refusal(build, people)
    data = build(people, "dataset.skip_unlabelled=true")
    assert data.notes == ["Rows without a label in 'repaid' are left out: 2."]
    assert {*range(90)} - {row for rows in data.positions.values() for row in rows.tolist()} == {3, 50}
    assert "No row has a label" in refusal(build, people.assign(repaid=blank), skip_unlabelled=True)


def test_a_dash_in_a_quantity_is_left_out_as_advised(build, people):
    people["repaid"] = ["-", *range(89)]
    task = HistogramMatching(name="histogram_matching", bins=5)
    data = build(
        people, advice(refusal(build, people, task=task), "missing"), skip_unlabelled=True, task=task
    )
    assert sum(len(split) for split in data.splits.values()) == 89


@pytest.mark.parametrize("grades", [range(19), (1, 2, 3, 4, 5)])
def test_many_classes_are_pointed_out_with_the_ways_out(build, people, grades):
    people["repaid"] = cycle(*grades)
    note = build(people).notes[0]
    assert f"read as {len(grades)} classes" in note
    assert build(people, advice(note, "positive")).schema.kind == "binary"
    task = HistogramMatching(name="histogram_matching", bins=5)
    assert build(people, "dataset.kind=regression", task=task).schema.kind == "regression"
    assert note not in build(people, "dataset.kind=multiclass").notes


@pytest.mark.parametrize("constraint", ["gap(tpr(), by=SEX) <= 0.1", "tpr(sex='F') >= 0.5"])
def test_a_constrained_column_that_is_a_feature_draws_a_warning(build, people, constraint):
    task = Custom(name="custom", constraints=[constraint], objective=None)
    (note,) = build(people, task=task, groups=[]).notes
    assert re.match(r"The model reads 'sex', a column that it is constrained on.*dataset\.drop", note)
    blind = build(people, task=task, groups=[], drop=["sex"])
    assert (blind.notes, blind.schema.inputs) == ([], ["x"])


@pytest.mark.parametrize(("lone", "level"), [("X", "X"), (None, "missing")])
def test_a_group_of_one_row_is_kept_and_named(build, people, lone, level):
    people.loc[0, "sex"] = lone
    for seed in range(3):
        assert f"Group {level!r} has only 1 rows" in build(people, seed=seed).notes[0]


def test_a_column_that_was_left_out_comes_back_as_advised(build, people):
    people["shelf_id"] = np.arange(90) * 7
    assert "give its type in dataset.types" in build(people).notes[0]
    assert build(people, "dataset.types={shelf_id:number}").schema.input_types["shelf_id"] == "number"
