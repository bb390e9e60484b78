import json

import numpy as np
import pandas as pd
import pytest

import derand_torch as dr
from derand_torch.errors import DerandError


@pytest.fixture
def marks():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"study": random.normal(size=900).round(3), "age": random.integers(18, 70, 900)})
    return frame.assign(mark=(65 + 10 * frame.study + random.normal(0, 5, 900)).round())


@pytest.fixture
def cut(build):
    return lambda frame, *arguments, **settings: build(
        frame, *arguments, **{"target": "mark", "groups": ["age"]} | settings
    )


def in_file_order(dataset, column):
    splits = dataset.splits
    parts = [pd.Series(column(splits[name].labels), rows.numpy()) for name, rows in dataset.positions.items()]
    return pd.concat(parts).sort_index().tolist()


def test_a_value_on_an_edge_is_in_the_upper_band(marks, cut):
    dataset = cut(marks, "dataset.bands={AGE:[40,25],mark:70}")
    assert dataset.schema.levels["group"] == ["under 25", "25 to under 40", "40 or more"]
    assert dataset.schema.classes == ["under 70", "70 or more"]
    assert dataset.schema.inputs == ["study"]
    assert in_file_order(dataset, lambda labels: labels.y) == (marks.mark >= 70).tolist()
    groups = in_file_order(dataset, lambda labels: labels.attributes["group"])
    assert groups == np.digitize(marks.age, [25, 40]).tolist()


def test_the_lower_band_can_be_positive_and_more_bands_are_classes(marks, cut):
    lower = cut(marks, "dataset.bands={age:[40],mark:[70]}", positive="under 70")
    assert in_file_order(lower, lambda labels: labels.y) == (marks.mark < 70).tolist()
    three = cut(marks, "dataset.bands={age:[40],mark:[55,70]}")
    assert in_file_order(three, lambda labels: labels.y) == np.digitize(marks.mark, [55, 70]).tolist()


def test_any_name_float32_and_blanks(marks, cut, tmp_path):
    frame = marks.assign(mark=(marks.mark / 100).astype("float32")).rename(columns={"age": "Größe (cm)"})
    frame.loc[:9, "mark"] = np.nan
    frame.to_parquet(path := tmp_path / "marks.parquet")
    bands = "dataset.bands={Größe (cm):[25, 40.5],mark:[0.7]}"
    dataset = cut(path, bands, groups=["Größe (cm)"], skip_unlabelled=True)
    assert dataset.schema.levels["group"][-1] == "40.5 or more"
    assert in_file_order(dataset, lambda labels: labels.y) == (marks.mark[10:] >= 70).tolist()


@pytest.mark.parametrize(
    ("bands", "message"),
    [
        ("[40]", "cuts columns at values"),
        ("{age:[old]}", "cuts 'age' at numbers"),
        ("{age:[40],mark:[0.7]}", "No row is in the band 'under 0.7' of 'mark', which runs from"),
        ("{age:[40],study:[0]}", "'study', which is not the target"),
        ("{aeg:[40]}", "no column 'aeg'"),
    ],
)
def test_refusals(marks, cut, bands, message):
    with pytest.raises(DerandError, match=message):
        cut(marks, f"dataset.bands={bands}")


def test_a_saved_model_reads_the_raw_columns(marks, derand, project):
    marks[:600].to_csv("marks.csv", index=False)
    (new := marks[600:]).to_csv("new.csv", index=False)
    table = "dataset=table", "dataset.path=marks.csv", "dataset.target=mark", "dataset.groups=[age]"
    settings = "dataset.bands={age:[40],mark:[70]}", "dataset.use_groups=true", "trainer.max_steps=10"
    code, _, err = derand("train", *table, *settings, "+strategy=threshold", "out=run")
    assert code == 0, err
    assert derand("audit", "run/models/threshold", "new.csv", "--out", "audit")[0] == 0

    model = dr.load("run/models/threshold")
    passed = pd.Series(model.predict(new) == "70 or more", new.index)
    (entry,) = json.loads((project / "audit/certificate.json").read_text())["strategies"].values()
    rates = {rate["name"]: rate["value"] for rate in entry["rates"]}
    assert rates["tpr(group='40 or more')"] == pytest.approx(
        passed[(new.mark >= 70) & (new.age >= 40)].mean()
    )
    assert {rate.name: rate.value for rate in dr.certify(model, new, new.mark, new.age).rates} == rates
    with pytest.raises(DerandError, match="places of its bands"):
        dr.certify(model, new, (new.mark >= 70).astype(int))
