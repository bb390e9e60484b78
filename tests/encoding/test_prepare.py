import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import labels_and_groups

from derand_torch.encoding import prepare as preparing
from derand_torch.encoding.prepare import prepare
from derand_torch.encoding.schema import Schema
from derand_torch.encoding.source import table_source
from derand_torch.errors import DerandError, DerandWarning
from derand_torch.tables import reader


def with_cell(frame, column, row, value):
    frame = frame.astype({column: object})
    frame.loc[row, column] = value
    return frame


def test_every_row_lands_in_one_split_by_seed(fit, loans):
    data = fit(loans)
    assert [len(split.x) for split in data.splits.values()] == [53, 27, 40]
    assert sorted(torch.cat(list(data.positions.values())).tolist()) == list(range(120))
    assert data.digest == fit(loans).digest
    assert data.digest != fit(loans, seed=1).digest
    assert data.digest != fit(with_cell(loans, "income", 7, 1)).digest


def test_the_summary_says_what_was_understood(fit, loans):
    data = fit(loans, drop=["Visits"])
    assert [role for _, role, _ in data.summary] == [
        "feature",
        "dropped",
        *["feature"] * 4,
        "group",
        "target",
    ]
    types = {"city": "category", "income": "number", "joined": "date", "member": "boolean", "ratio": "number"}
    assert data.schema.input_types == types
    assert data.notes == []


def test_the_encoding_is_fitted_on_training_rows_only(fit, loans):
    data = fit(loans)
    row = int(data.positions["test"][0])
    changed = fit(with_cell(with_cell(loans, "income", row, 1e9), "city", row, "Oslo"))
    assert changed.schema == data.schema
    income = data.splits["train"].x[:, data.schema.feature_names.index("income")]
    assert (income.mean(), income.std(correction=0)) == pytest.approx((0, 1), abs=1e-5)


@pytest.mark.parametrize(
    ("labels", "positive", "kind", "classes"),
    [
        ([0, 1], None, "binary", [0, 1]),
        ([-1.0, 1.0], None, "binary", [-1, 1]),
        ([False, True], None, "binary", [False, True]),
        (["no", "yes"], False, "binary", ["yes", "no"]),
        (["bad", "good"], "BAD", "binary", ["good", "bad"]),
        ([2, 10, 1], None, "multiclass", [1, 2, 10]),
    ],
)
def test_labels_come_back_as_they_went_in(fit, loans, labels, positive, kind, classes):
    loans["repaid"] = np.resize(labels, len(loans))
    data = fit(loans, positive=positive)
    schema, test = Schema.from_json(json.loads(json.dumps(data.schema.to_json()))), data.splits["test"]
    assert (schema, schema.kind, repr(schema.classes)) == (data.schema, kind, repr(classes))
    assert schema.decode(test.labels.y).tolist() == loans.repaid[data.positions["test"].numpy()].tolist()
    assert schema.decode(test.labels.y[:, None].expand(-1, 3)).shape == (40, 3)


def test_a_quantity_is_scaled_by_its_training_range(fit, loans):
    data = fit(loans, target="income")
    train = data.splits["train"]
    assert (data.schema.kind, train.labels.y.min(), train.labels.y.max()) == ("regression", 0, 1)
    assert data.schema.decode(train.labels.y) == pytest.approx(
        loans.income[data.positions["train"].numpy()].to_numpy(), abs=1
    )


def test_one_label_against_the_rest_is_noted(fit, loans):
    data = fit(loans.assign(repaid=np.resize(["late", "never", "paid"], 120)), positive="paid")
    assert data.schema.classes == ["not paid", "paid"]
    assert "['late', 'never']" in data.notes[0]


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (None, {"target": "repayed"}, "no column 'repayed'. Did you mean 'repaid'"),
        (None, {"groups": ["race"]}, "no column 'race'"),
        (None, {"columns": ["region"]}, "no column 'region'"),
        (None, {"groups": ["repaid"]}, "is the target"),
        (None, {"groups": [], "columns": ["group"]}, "dataset.groups"),
        (None, {"groups": [], "use_groups": True}, "dataset.groups"),
        (None, {"positive": "maybe"}, "'maybe' does not occur in 'repaid'"),
        (None, {"kind": "binery"}, "Did you mean 'binary'"),
        (None, {"min_group_size": 100}, "Lower dataset.min_group_size"),
        (None, {"fractions": (1, 1, 1)}, "sum to 1"),
        (None, {"target": "sex", "groups": []}, "dataset.positive"),
        (lambda frame: frame.assign(repaid="yes"), {}, "single class 'yes'"),
        (lambda frame: frame.assign(sex="Male"), {}, "single group 'Male'"),
        (lambda frame: with_cell(frame, "repaid", 5, None), {}, "'repaid' has no value in row 5"),
        (lambda frame: with_cell(frame, "income", 9, np.inf), {}, "'income' has 'inf' in row 9.*infinite"),
        (lambda frame: with_cell(frame, "income", 9, "lots"), {}, "'income' has 'lots' in row 9"),
        (lambda frame: with_cell(frame, "income", 9, "lots"), {"target": "income"}, "'lots' in row 9"),
        (lambda frame: with_cell(frame, "joined", 3, "2021-02-30"), {}, "'joined' has '2021-02-30' in row 3"),
        (lambda frame: frame.assign(joined="01/02/2024"), {}, "dataset.day_first"),
        (lambda frame: frame[:2], {}, "2 rows"),
        (lambda frame: frame[:0], {}, "is empty"),
    ],
)
def test_bad_training_input_is_named(fit, loans, change, settings, message):
    with pytest.raises(DerandError, match=message):
        fit(change(loans) if change else loans, **settings)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frame: frame.drop(columns=["city", "income"]), "no column 'city', 'income'"),
        (lambda frame: with_cell(frame, "income", 9, -np.inf), "'income' has '-inf' in row 9"),
        (lambda frame: with_cell(frame, "visits", 2, "many"), "'visits' has 'many' in row 2"),
        (lambda frame: with_cell(frame, "member", 2, "maybe"), "'member' has 'maybe' in row 2"),
        (lambda frame: frame.assign(visits="1,250"), "--decimal"),
        (lambda frame: frame.assign(joined="01/02/2024"), "--day-first"),
        (lambda frame: with_cell(frame, "sex", 4, "Unstated"), "Group 'Unstated' was not seen.*row 4"),
        (lambda frame: frame.to_numpy(), "DataFrame"),
    ],
)
def test_bad_prediction_input_is_named(fit, loans, change, message):
    schema = fit(loans, use_groups=True).schema
    with pytest.raises(DerandError, match=message):
        schema.encode(change(loans))


def test_unseen_values_are_counted_in_one_warning(fit, loans):
    schema = fit(loans).schema
    with pytest.warns(DerandWarning, match="3 in 'city', 1 in 'income'") as caught:
        x, _ = schema.encode(with_cell(loans[:3].assign(city="Oslo"), "income", 0, None))
    assert len(caught) == 1
    assert x.isfinite().all()
    assert schema.encode(loans[:0])[0].shape == (0, x.shape[1])
    assert schema.attributes["group"].encode([pd.Series(["Unstated"])]).tolist() == [-1]
    with pytest.raises(DerandError, match="'maybe' in row 0"):
        labels_and_groups(schema, loans.assign(repaid="maybe"))


def test_suspect_columns_are_noted_and_ids_stay_out_of_the_schema(fit, loans):
    rows = np.arange(len(loans))
    suspects = {
        "email": [f"person{row}@example.org" for row in rows],
        "customer_id": 7919 * rows,
        "line": rows,
    }
    leaks = {
        "closed": loans.repaid.map({"yes": "a", "no": "b"}),
        "owed": (loans.repaid == "no") * loans.income,
    }
    data = fit(loans.assign(**suspects, **leaks, rooms=np.resize([*"1234567", "8+"], 120)))
    notes = {note.split("'")[1]: note for note in data.notes}
    expected = {"email": "left out", "customer_id": "left out", "line": "an id", "rooms": "as categories"}
    expected |= dict.fromkeys(leaks, "leak")
    assert notes.keys() == expected.keys()
    assert all(words in notes[name] for name, words in expected.items())
    assert "example.org" not in json.dumps(data.schema.to_json())


def test_ids_that_repeat_or_are_numbers_draw_a_warning_and_money_does_not(fit, loans):
    random, many = np.random.default_rng(0), pd.concat([loans] * 30, ignore_index=True)
    many["customer"] = [f"C{number}" for number in random.integers(400, size=len(many))]
    many["account"] = random.choice(10**8, len(many), replace=False) + 10**8
    many["fee"] = [f"{amount:.2f} EUR" for amount in random.lognormal(5, size=len(many))]
    data = fit(many)
    assert {note.split("'")[1] for note in data.notes if "may be an id" in note} == {"customer", "account"}
    assert data.schema.input_types["fee"] == "number"


def test_a_group_with_no_positives_is_named(fit, loans):
    loans.loc[loans.sex == "Female", "repaid"] = "no"
    assert fit(loans).notes == ["Group 'Female' has no positives in the training rows."]


def test_small_intersections_are_merged(fit, loans):
    loans["race"] = ["Asian", "Inuit", *np.resize(["Black", "White"], 118)]
    data = fit(loans, groups=["sex", "race"], columns=["SEX", "city", "group"], use_groups=True)
    levels, train = data.schema.levels, data.splits["train"]
    assert levels["group"] == ["Female & Black", "Female & White", "Male & Black", "Male & White", "other"]
    assert levels["SEX"] == ["Female", "Male"]
    assert "merged into 'other'" in data.notes[0]
    assert labels_and_groups(data.schema, loans[:2])[1]["group"].tolist() == [4, 4]
    assert torch.equal(train.x[:, data.schema.group_features].argmax(1), train.labels.attributes["group"])
    assert "city=Zürich" in data.schema.feature_names


def test_the_protected_group_is_one_of_the_levels(loans, tmp_path):
    loans.to_csv(path := tmp_path / "loans.csv", index=False)
    source = table_source(path, "repaid", groups="sex")
    assert prepare(replace(source, protected="female"), seed=0).protected == "Female"
    with pytest.raises(DerandError, match="Did you mean 'Female'"):
        prepare(replace(source, protected="femal"), seed=0)


@pytest.mark.parametrize(
    "spelling", [{True: "paid", False: "late"}, {True: 1, False: 0}, {True: True, False: False}]
)
def test_earlier_decisions_are_class_indices(fit, loans, spelling):
    loans = loans.assign(
        repaid=loans.repaid.map({"yes": "paid", "no": "late"}), old=loans.member.map(spelling)
    )
    data = fit(loans, positive="paid", references=["OLD"])
    test = data.splits["test"]
    assert test.labels.attributes["OLD"].tolist() == loans.member[data.positions["test"].numpy()].tolist()
    assert "old" not in data.schema.inputs


def test_keys_do_not_depend_on_their_type(fit, loans):
    data = fit(loans.assign(account=range(120)), key="account")
    assert torch.equal(data.splits["val"].labels.key, data.positions["val"])
    assert "account" not in data.schema.feature_names

    def key(value):
        return data.schema.encode(loans[:1].assign(account=[value]))[1].item()

    assert {key(value) for value in (17, 17.0, "17", " 17.0")} == {17}
    assert key(str(2**62 + 1)) == key(2**62 + 1) == 2**62 + 1
    assert key("AB-1") == key("ab-1 ") != key("ab-2")
    with pytest.raises(DerandError, match="needs a key"):
        key(None)


def test_a_table_without_features_still_has_a_column(fit, loans):
    assert fit(loans[["sex", "repaid"]]).splits["val"].x.shape == (27, 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "categories and the limit is 1,000"),
        ({"groups": ["shop"], "min_group_size": 1}, "1,200 groups and the limit is 256"),
        ({"target": "shop"}, "1,200 classes and the limit is 256"),
    ],
)
def test_limits_are_refused(fit, make_loans, settings, message):
    frame = make_loans(12_000)[["sex", "repaid"]].assign(shop=[f"s{row % 1200}" for row in range(12_000)])
    with pytest.raises(DerandError, match=message):
        fit(frame, **settings)


def test_a_large_table_streams_to_a_file_whatever_its_chunks(make_loans, tmp_path, monkeypatch):
    loans = make_loans(3_000)
    loans.to_parquet(path := tmp_path / "loans.parquet")
    source = table_source(path, "repaid", groups=["sex"])
    monkeypatch.setattr(preparing, "SAMPLE_CELLS", 4_000)
    in_memory = prepare(source, seed=0)
    monkeypatch.setattr(preparing, "MEMORY_BYTES", 0)
    monkeypatch.setattr(reader, "CHUNK_CELLS", 500)
    streamed = prepare(source, seed=0, scratch=tmp_path / "scratch")
    assert streamed.digest == in_memory.digest
    assert list((tmp_path / "scratch").iterdir()) == []
    for name, split in streamed.splits.items():
        assert torch.equal(split.x, streamed.schema.encode(loans.iloc[streamed.positions[name].numpy()])[0])


def test_a_damaged_schema_is_named():
    with pytest.raises(DerandError, match="damaged"):
        Schema.from_json({"target": {}})
