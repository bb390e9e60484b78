"""The application is one more entry point to the pipeline that a user's own script takes."""

import json
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import trainer
from torch.utils.data import DataLoader

import derand_torch as dr


@pytest.mark.filterwarnings("ignore::derand_torch.DerandWarning")
def test_a_plain_script_decides_as_the_application_does_also_from_its_cache(derand, table):
    command = ["train", *table, "strategy=varbin", "seed=4", "trainer.max_steps=60"]
    assert "Training" in derand(*command, "out=trained")[2]
    code, _, err = derand(*command, "out=cached")
    assert code == 0 and "Training" not in err

    frame = pd.read_csv("loans.csv")
    x = dr.load("trained/models/varbin").encode(frame)[0]
    train = pd.read_csv("trained/splits.csv").query("split == 'train'").row.tolist()
    batch = (
        x[train],
        torch.tensor((frame.repaid == "yes")[train].values),
        torch.tensor((frame.sex == "Male")[train].values),
    )
    post = dr.Derandomize(dr.VarBin(seed=4, strict=True))
    module = dr.Linear(dr.Problem(dr.equalized_odds(0.02)), batch[0])
    trainer(dr.Lagrangian(), post, max_steps=60).fit(module, DataLoader([batch], None, collate_fn=tuple))

    for run in ("trained", "cached"):
        assert torch.equal(dr.load(f"{run}/models/varbin")(x), post.models["varbin"](x))
    assert len(post.models["varbin"].explain(x).member.unique()) > 1


@pytest.mark.parametrize(
    ("overrides", "strict"),
    [
        (["+strategy=varbin"], True),
        (["+strategy=lsh", "+experiment=paper"], False),
        (["+experiment=paper", "+strategy=hashing"], False),
        (["+experiment=paper"], False),
        ([], True),
    ],
)
def test_draws_are_strict_except_in_the_papers_protocol(overrides, strict):
    from hydra import compose, initialize_config_dir
    from omegaconf import OmegaConf

    from derand_torch.app.settings.config import build_strategies
    from derand_torch.app.settings.files import CONF

    with initialize_config_dir(str(CONF), version_base="1.3"):
        strategies = build_strategies(OmegaConf.to_container(compose("config", overrides), resolve=True))
    assert {strategies[name].strict for name in ("hashing", "varbin", "lsh") if name in strategies} == {
        strict
    }


def test_the_unconstrained_model_has_the_runs_objective(derand, table):
    task = ["task=custom", "task.objective=tpr() - 4 * fpr()", "task.constraints=demographic_parity(0.1)"]
    assert derand("train", *table, *task, "strategy=varbin", "trainer.max_steps=60", "out=run")[0] == 0
    found = pd.read_csv("run/results.csv").query("split == 'train'").set_index("method").objective
    assert found["unconstrained"] > found["stochastic"]


def test_a_group_without_positives_is_left_out_of_training_but_not_of_the_certificate(derand, table):
    frame = pd.read_csv("loans.csv")
    frame.loc[frame.query("repaid == 'no'").index[:3], "sex"] = "Diverse"
    frame.to_csv("loans.csv", index=False)
    code, out, err = derand("train", *table, "strategy=auto", "trainer.max_steps=40", "out=run")
    assert code == 0, err
    assert "tpr(group='Diverse') is undefined" in out + err
    certificate = json.loads(Path("run/certificate.json").read_text())
    assert certificate["strategies"]["auto"]["constraints"][0]["high"] > 0.5
