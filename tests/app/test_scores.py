"""Scores and reasons of the models that `derand train` saves."""

import numpy as np
import pandas as pd
import pytest

import derand_torch as dr


@pytest.mark.parametrize("model", ["linear", "boosted"])
def test_the_two_columns_that_set_the_label_lead_the_reasons(derand, model):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(3000, 10)).round(2)).add_prefix("c")
    chance = 1 / (1 + np.exp(-4 * (frame["c2"] - frame["c7"])))
    frame.assign(sex=random.choice(["F", "M"], 3000), y=random.random(3000) < chance).to_csv(
        "ten.csv", index=False
    )
    table = ["dataset=table", "dataset.path=ten.csv", "dataset.target=y", "dataset.groups=[sex]"]
    settings = ["task=demographic_parity", "task.slack=0.1", "strategy=hashing", "trainer.max_steps=60"]
    assert derand("train", *table, *settings, f"model={model}", "out=run")[0] == 0

    loaded = dr.load("run/models/hashing")
    decided = loaded.decide(frame[:1000], score=True, reasons=2)
    assert decided[["reason_1", "reason_2"]].isin(["c2", "c7"]).all(axis=1).mean() >= 0.9
    assert (decided["score"] - chance[:1000]).abs().mean() < 0.05
    for rows in (frame[3:4], frame[999::-50]):
        assert loaded.decide(rows, score=True, reasons=2).to_dict() == decided.loc[rows.index].to_dict()
