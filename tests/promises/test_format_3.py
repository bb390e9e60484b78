"""What format 3 wrote must open for good. The files in format-3/ are never written again."""

import json
from pathlib import Path

import pandas as pd
import pytest

import derand_torch as dr

FOLDER = Path(__file__).parent / "format-3"


@pytest.mark.parametrize("name", ["exact_levels", "decimal_comma"])
def test_a_model_reads_its_cells_as_it_did(name, tmp_path):
    model = dr.load(FOLDER / "models" / name)
    rows = pd.read_csv(FOLDER / "cells.csv", sep=";", dtype=str)
    if name == "exact_levels":  # it was fitted on numbers, and the other on these texts
        rows["amount"] = rows.amount.str.replace(".", "").astype(int)
    assert model.predict(rows).tolist() == pd.read_csv(FOLDER / "cells-decisions.csv")[name].tolist()

    dr.save(model, tmp_path / "again")
    assert json.loads((tmp_path / "again" / "model.json").read_text())["format_version"] == 3


def test_a_model_of_overlapping_columns_decides_as_it_did():
    rows = pd.read_csv(FOLDER / "overlapping.csv")
    decided = rows.pop("decision")
    assert dr.load(FOLDER / "models" / "overlapping").predict(rows).tolist() == decided.tolist()


@pytest.mark.filterwarnings("ignore::derand_torch.DerandWarning")
@pytest.mark.parametrize("name", ["distilled_trees", "distilled_weights", "anchored"])
def test_a_cut_decides_and_scores_as_it_did(name):
    model = dr.load(FOLDER / "models" / name)
    rows = pd.read_csv(FOLDER / "applicants.csv")
    assert model.predict(rows).tolist() == rows[name].tolist()
    assert model.predict_score(rows) == pytest.approx(rows[f"{name} score"], abs=1e-7)


def test_a_column_of_yes_and_no_is_still_text_to_an_export(tmp_path):
    model = dr.load(FOLDER / "models" / "yes_and_no")
    assert model.predict(pd.DataFrame({"owner": ["yes", "no"]})).tolist() == [True, False]
    assert "'owner': string" in dr.export_onnx(model, tmp_path / "model.onnx", raw=True)


def test_bands_and_group_probabilities_are_read_as_they_were():
    model = dr.load(FOLDER / "models" / "estimated_groups")
    rows = pd.read_csv(FOLDER / "marks.csv")
    assert model.predict(rows).tolist() == rows["decision"].tolist()
    found = dr.certify(model, rows)
    assert found.verdict == "estimated"
    assert found.objective.value == pytest.approx(
        ((rows["mark"] >= 70) != (rows["decision"] == "70 or more")).mean()
    )
