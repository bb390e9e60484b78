"""The deterministic models in the user's Trainer, and the entry points that are open to their own code."""

import csv
import warnings
from dataclasses import dataclass

import lightning as L
import pytest
import torch
from helpers import people, trainer
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader
from training.users import (
    GROUP,
    SLACK,
    Scorer,
    X,
    Y,
    assert_fair_and_useful,
    chance,
    loader,
    spread,
    train,
)

import derand_torch as dr

NEW = people(300, seed=1)


class Evaluating(Scorer):
    def validation_step(self, batch, _):
        pass

    def test_step(self, batch, _, dataloader_idx=0):
        pass


def figures(model, x, y, group):
    return [(model(x) != y).double().mean().item(), spread(model(x), group) - SLACK]


def logged(metrics, prefix):
    return pytest.approx(
        [float(metrics[f"{prefix}/{name}"]) for name in ("objective", "violation")], abs=1e-6
    )


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    torch.manual_seed(0)
    module = Evaluating(nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1)))
    settings = {"logger": CSVLogger(tmp_path_factory.mktemp("logs")), "enable_checkpointing": True}
    _, post = train(module, loader(), loader(*NEW), strategies=[dr.VarBin(), dr.Hashing()], **settings)
    with open(module.trainer.logger.experiment.metrics_file_path) as file:  # noqa: PTH123
        return module.trainer, module, post, list(csv.DictReader(file))[-1]


def test_the_logger_gets_each_strategys_figures(fitted):
    *_, post, metrics = fitted
    for name, model in post.models.items():
        assert figures(model, X, Y, GROUP) == logged(metrics, f"{name}/train")
        assert figures(model, *NEW) == logged(metrics, f"{name}/val")
    assert float(metrics["stochastic/train/violation"]) <= 0


def test_validate_and_test_measure_them(fitted):
    runner, module, post, _ = fitted
    (metrics,) = runner.validate(module, loader(*NEW, batch_size=70), verbose=False)
    assert figures(post.models["varbin"], *NEW) == logged(metrics, "varbin/val")
    metrics = runner.test(module, [loader(), loader(*NEW)], verbose=False)[1]
    assert figures(post.models["hashing"], *NEW) == logged(metrics, "hashing/test_1")


def test_batches_of_another_layout_cost_only_a_warning(fitted):
    runner, module, *_ = fitted
    with pytest.warns(dr.DerandWarning, match="were not measured"):
        runner.test(module, loader(X), verbose=False)


def test_predict_with_and_without_labels(fitted):
    runner, _, post, _ = fitted
    for batches in (loader(), loader(X), DataLoader(X, 100), DataLoader([{"x": x} for x in X], 100)):
        assert torch.equal(
            torch.cat(runner.predict(post.predictor("varbin"), batches)), post.models["varbin"](X)
        )
    with pytest.raises(dr.DerandError, match="Did you mean 'varbin'"):
        post.predictor("varbn")


def test_new_callbacks_get_the_models_back_from_the_best_checkpoint(fitted):
    runner, _, post, _ = fitted
    again = dr.Derandomize(dr.VarBin(), dr.Hashing())
    module = Evaluating(nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1)))
    path = runner.checkpoint_callback.best_model_path
    (metrics,) = trainer(dr.Lagrangian(), again).test(module, loader(*NEW), ckpt_path=path, verbose=False)
    for name, model in post.models.items():
        assert torch.equal(again.models[name](X), model(X))
        assert figures(model, *NEW) == logged(metrics, f"{name}/test")


class Remembering(Scorer):
    def __init__(self, problem: dr.Problem):
        super().__init__(problem=problem)
        self.save_hyperparameters()

    def train_dataloader(self):
        return loader()


def test_a_problem_among_the_hyperparameters(tmp_path):
    problem = dr.Problem(dr.equalized_odds(1 / 30), dr.precision() >= 0.7, levels={"group": ["F", "M"]})
    train(module := Remembering(problem), max_epochs=1)
    module.trainer.save_checkpoint(tmp_path / "last.ckpt")
    again = Remembering.load_from_checkpoint(tmp_path / "last.ckpt", weights_only=True).problem
    assert vars(again) == vars(problem)


def noisy(rows, seed):
    return people(rows, seed=seed, features=30)


def memorising(constrain_on, solver=None):
    net = nn.Sequential(nn.Linear(30, 64), nn.ReLU(), nn.Linear(64, 1))
    module = Scorer(net, dr.Problem(dr.tpr() >= 0.9), optimizer=lambda each: torch.optim.Adam(each, 0.02))
    lagrangian = dr.Lagrangian(solver, constrain_on=constrain_on, every=10)
    loaders = loader(*noisy(300, 0), batch_size=300), loader(*noisy(4000, 1), batch_size=4000)
    _, post = train(module, *loaders, lagrangian=lagrangian, max_epochs=80)
    x, y, _ = noisy(20_000, 2)
    return post.models["varbin"](x)[y == 1].double().mean(), (post.models["varbin"](x) != y).double().mean()


def test_a_network_that_learns_its_rows_gets_a_warning():
    with pytest.warns(dr.DerandWarning, match=r"tpr\(\) >= 0.9 is met on the training rows.*constrain_on"):
        assert memorising("train")[0] < 0.8


@pytest.mark.parametrize("solver", ["lp", "proxy"])
def test_constraints_on_validation_rows_hold_on_new_ones(solver):
    recall, error = memorising("val", solver)
    assert recall >= 0.88
    assert error < 0.45  # accepting everyone would have 0.48


def test_a_miss_within_sampling_error_gets_no_warning():
    with warnings.catch_warnings(record=True, action="always") as caught:
        lagrangian, _ = train(Scorer(), loader(), loader(*NEW))
    assert spread(chance(lagrangian.ensemble, NEW[0]), NEW[2]) > SLACK
    assert not any("sampling error" in str(each.message) for each in caught)


def test_constraining_on_validation_needs_a_loader():
    with pytest.raises(dr.DerandError, match="validation loader"):
        train(Scorer(), lagrangian=dr.Lagrangian(constrain_on="val"))


class Heaviest(dr.Strategy):
    def fit(self, ensemble, data):
        return self.member(ensemble, int(ensemble.weights.argmax()))


@dataclass
class Closest(dr.Strategy):
    tries: int = 3

    def fit(self, ensemble, data):
        models = [dr.Hashing(seed=seed).fit(ensemble, data) for seed in range(self.tries)]
        return min(models, key=lambda model: self.measure(model, data).violation)


def test_strategies_of_ones_own():
    members = [nn.Linear(5, 1), nn.Linear(5, 1)]
    post = dr.Derandomize(
        Heaviest(), Closest(), **{f"seed{seed}": dr.Hashing(seed=seed) for seed in range(3)}
    )
    heaviest, closest, *drawn = post.fit(members, [0.4, 0.6], X, Y, GROUP, problem=Scorer().problem).values()
    assert list(post.models)[:2] == ["heaviest", "closest"]
    assert torch.equal(heaviest(X), (members[1](X)[:, 0] > 0).long())
    assert spread(closest(X), GROUP) == min(spread(model(X), GROUP) for model in drawn)


def test_a_strategys_mistakes_are_named():
    with pytest.raises(dr.DerandError, match="cannot be 'a/b'"):
        dr.Derandomize(type("Slashed", (Heaviest,), {"name": "a/b"})())
    loose = type("Loose", (dr.Strategy,), {"fit": lambda *_: nn.Linear(5, 1)})()
    with pytest.raises(dr.DerandError, match="returned a Linear"):
        dr.Derandomize(loose).fit([nn.Linear(5, 1)], [1], X)


YAML = """
model:
  problem:
    class_path: derand_torch.Problem
    init_args:
      subject_to: ["demographic_parity(0.03)", "tpr() >= 0.5"]
      objective: error()
trainer:
  max_epochs: 4
  accelerator: cpu
  callbacks:
    - class_path: derand_torch.Lagrangian
      init_args: {every: 4}
    - class_path: derand_torch.Derandomize
      init_args:
        using:
          - class_path: derand_torch.VarBin
            init_args: {seed: 3}
          - class_path: derand_torch.Threshold
"""


def test_everything_from_lightning_clis_yaml(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["main.py"])
    (tmp_path / "config.yaml").write_text(YAML)
    cli = LightningCLI(Remembering, args=["fit", "--config", "config.yaml"], seed_everything_default=0)
    lagrangian, post = cli.trainer.callbacks[:2]
    assert post._strategies == {"varbin": dr.VarBin(seed=3), "threshold": dr.Threshold()}
    assert len(cli.model.problem.constraints) == 2
    assert_fair_and_useful(lagrangian)
    assert isinstance(post.predictor(), L.LightningModule)
