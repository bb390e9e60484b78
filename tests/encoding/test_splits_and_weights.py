from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import labels_and_groups

from derand_torch.datasets import named_source
from derand_torch.encoding.prepare import prepare
from derand_torch.encoding.schema import Schema
from derand_torch.errors import DerandError


def rows_of(data):
    return {name: rows.tolist() for name, rows in data.positions.items()}


@pytest.mark.parametrize("key", [None, "account"])
def test_the_default_split_deals_out_one_permutation(build, loans, key):
    places = np.random.default_rng(3).permutation(120)
    expected = {"train": places < 53, "val": (places >= 53) & (places < 80), "test": places >= 80}
    data = build(loans.assign(account=np.arange(120)[::-1]), key=key)
    assert rows_of(data) == {name: np.flatnonzero(rows).tolist() for name, rows in expected.items()}


def test_shares_may_leave_out_validation(build, loans):
    sizes = {name: len(rows) for name, rows in rows_of(build(loans, split=[0.8, 0, 0.2])).items()}
    assert sizes == {"train": 96, "test": 24}


@pytest.mark.parametrize("shares", [[0.8, 0.2], [1, 0, 0], [80, 0, 20], ["a", 0, 1], [0.9, -0.1, 0.2]])
def test_bad_shares_are_refused(build, loans, shares):
    with pytest.raises(DerandError, match=r"dataset\.split=.*\[0.8,0,0.2\]"):
        build(loans, split=shares)


def test_a_column_gives_the_split(build, loans):
    data = build(loans.assign(Part=["Train"] * 100 + [" TEST"] * 20), split="part")
    assert rows_of(data) == {"train": list(range(100)), "test": list(range(100, 120))}
    assert "Part" not in data.schema.inputs


@pytest.mark.parametrize(
    ("last", "message"),
    [("holdout", "'holdout' in row 119"), ("", "no value in row 119"), ("val", "says test")],
)
def test_a_wrong_split_name_is_named(build, loans, last, message):
    with pytest.raises(DerandError, match=message):
        build(loans.assign(part=["train"] * 119 + [last]), split="part")


def test_a_key_stays_in_one_split(build, loans):
    loans["account"] = np.random.default_rng(0).integers(40, size=120)
    data = build(loans, key="account")
    accounts = [set(loans.account[rows]) for rows in rows_of(data).values()]
    assert sum(map(len, accounts)) == loans.account.nunique()
    assert len(data.splits["train"].labels.y) == pytest.approx(
        53, abs=int(loans.account.value_counts().max())
    )
    assert data.notes == []


def test_keys_across_the_users_splits_are_counted(build, loans):
    loans = loans.assign(account=np.arange(120) // 8, part=["train"] * 100 + ["test"] * 20)
    (note,) = build(loans, key="account", split="part").notes
    assert note.startswith("1 values of the key 'account'")


def test_boosting_learns_from_all_but_the_same_test_rows(build, loans):
    linear = rows_of(build(loans))
    data = build(loans, model={"name": "boosted"})
    assert rows_of(data) == {"train": sorted(linear["train"] + linear["val"]), "test": linear["test"]}
    income = data.splits["train"].x[:, data.schema.feature_names.index("income")]
    assert income.mean() == pytest.approx(0, abs=1e-5)


def test_a_score_is_a_feature_though_it_gives_the_target_away(build, loans):
    data = build(loans.assign(Risk=(loans.repaid == "yes") * 1), model={"name": "boosted", "score": "risk"})
    assert (data.score, data.schema.input_types["Risk"], data.notes) == ("Risk", "number", [])


def test_a_named_dataset_can_keep_its_numbers_and_take_weights():
    data = prepare(replace(named_source("adult"), buckets=False, weight="fnlwgt"), seed=0)
    assert {"age", "capital-gain"} <= set(data.schema.feature_names)
    assert sum(split.labels.weight.sum() for split in data.splits.values()) == 6_179_373_392


def test_weights_follow_their_rows_and_are_remembered(build, loans):
    loans["w"] = np.arange(120) / 7
    data = build(loans, weight="W")
    test = data.splits["test"]
    schema = Schema.from_json(data.schema.to_json())
    assert torch.equal(test.labels.weight, data.positions["test"].double() / 7)
    assert schema.weights(loans).tolist() == loans.w.tolist()
    assert schema.weights(loans.drop(columns="w")) is None
    assert ("w" in schema.inputs, schema.format_version) == (False, 2)
    assert data.digest != build(loans.assign(w=1), weight="w").digest
    plain = build(loans).schema
    assert (plain.weights(loans), plain.format_version, "weight" in plain.to_json()) == (None, 1, False)


@pytest.mark.parametrize("weight", [-1, None, np.inf, "heavy"])
def test_a_bad_weight_names_its_row(build, loans, weight):
    with pytest.raises(DerandError, match=r"'w' has .* in row 119"):
        build(loans.assign(w=[1] * 119 + [weight]), weight="w")


@pytest.mark.parametrize(
    ("first", "message"), [(0, "in row 0 .* no weight"), (1, "every test row, from row 100")]
)
def test_weights_that_are_all_zero_are_refused(build, loans, first, message):
    loans = loans.assign(w=[first] * 100 + [0] * 20, part=["train"] * 100 + ["test"] * 20)
    with pytest.raises(DerandError, match=message):
        build(loans, weight="w", split="part")


def test_a_quantity_beyond_the_training_range_stays_true(fit, loans):
    schema = fit(loans, target="income").schema
    y, _ = labels_and_groups(schema, loans[:2].assign(income=[-5e6, 9e6]))
    assert schema.decode(y) == pytest.approx([-5e6, 9e6])
