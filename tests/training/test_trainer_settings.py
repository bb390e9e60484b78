"""The callbacks among the rest of Lightning: loggers, checkpoints, precision and stopping."""

import csv

import lightning as L
import pytest
import torch
from helpers import trainer
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from training.users import GROUP, Scorer, X, Y, assert_fair_and_useful, loader, mlp, reported, train

import derand_torch as dr
from derand_torch.fitting.networks import snapshots


def test_csv_logger(tmp_path):
    logger = CSVLogger(tmp_path)
    lagrangian, _ = train(Scorer(), logger=logger)
    with (tmp_path / "lightning_logs/version_0/metrics.csv").open() as file:
        *snapshots, _ = ({k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file))
    assert snapshots == lagrangian.history
    assert set(lagrangian.history[0]) == {"step", "snapshot/objective", "snapshot/violation", "multiplier/0"}


def test_mlflow_logger(tmp_path):
    logger = MLFlowLogger(tracking_uri=f"sqlite:///{tmp_path}/mlflow.db", artifact_location=str(tmp_path))
    lagrangian, post = train(Scorer(), logger=logger, max_epochs=3)
    curve = logger.experiment.get_metric_history(logger.run_id, "snapshot/violation")
    assert [(m.step, m.value) for m in curve] == [
        (h["step"], h["snapshot/violation"]) for h in lagrangian.history
    ]
    assert logger.experiment.get_run(logger.run_id).info.status == "FINISHED"
    model = dr.load(logger.experiment.download_artifacts(logger.run_id, "models/varbin", str(tmp_path)))
    assert torch.equal(model(X), post.models["varbin"](X))
    assert str(model.problem) == str(Scorer().problem)


def _run(callbacks, seed=0, **settings):
    L.seed_everything(seed, verbose=False)
    module = Scorer(nn.Sequential(nn.Dropout(0.1), mlp()))
    trainer(*callbacks, max_epochs=4, **settings).fit(module, loader(shuffle=True))
    return module


def test_the_same_seed_gives_the_same_run_with_the_callbacks_in_either_order():
    pairs = [(dr.Lagrangian(every=4), dr.Derandomize()) for _ in range(3)]
    _run(pairs[0]), _run(pairs[1][::-1]), _run(pairs[2], seed=1)
    assert pairs[0][0].history == pairs[1][0].history != pairs[2][0].history
    assert torch.equal(pairs[0][1].models["varbin"](X), pairs[1][1].models["varbin"](X))


def test_without_constraints_their_training_is_left_exactly_as_it_was():
    def step(self, batch):
        scores = self(batch[0])
        return self.problem(scores, batch[1], loss=(scores[:, 0] - batch[1]).square().mean())

    weights = []
    for callbacks in ([], [dr.Lagrangian()]):
        torch.manual_seed(0)
        module = Scorer(nn.Sequential(nn.Dropout(0.1), mlp()), dr.Problem(), step)
        trainer(*callbacks, max_epochs=2).fit(module, loader(shuffle=True))
        weights.append(nn.utils.parameters_to_vector(module.parameters()))
    assert torch.equal(*weights)


def test_early_stopping_sees_the_plain_loss_and_still_ends_with_a_model():
    class Stopping(Scorer):
        def validation_step(self, batch, _):
            self.log("val_loss", self.training_step(batch, 0))

    module, stop = Stopping(), EarlyStopping("val_loss", min_delta=10, patience=25)
    lagrangian, post = train(
        module, loader(), loader(), lagrangian=dr.Lagrangian(), callbacks=[stop], max_epochs=999
    )
    assert module.trainer.current_epoch == 26
    plain = nn.functional.binary_cross_entropy_with_logits(module(X)[:, 0], Y.float())
    assert module.trainer.callback_metrics["val_loss"] == pytest.approx(plain.item(), rel=1e-5)
    assert_fair_and_useful(lagrangian)
    assert "varbin" in post.models


class _Stream(IterableDataset):
    def __iter__(self):
        return iter(loader(shuffle=True))


@pytest.mark.parametrize("ending", ["early stopping", "stream", "stream within max_steps"])
def test_a_training_of_unknown_length_is_as_good_as_one_that_was_planned(ending):
    def error(rows, **settings):
        torch.manual_seed(0)
        lagrangian, _ = train(
            module := Scorer(mlp(), step=step), rows, lagrangian=dr.Lagrangian(), **settings
        )
        assert module.trainer.global_step == 48
        return reported(lagrangian).objective

    def step(self, batch):
        self.log("flat", 0.0)
        return self.problem(self(batch[0]), *batch[1:])

    if ending == "early stopping":
        found = error(loader(shuffle=True), max_epochs=999, callbacks=[EarlyStopping("flat", patience=7)])
    else:
        found = error(DataLoader(_Stream(), batch_size=None), max_steps=-1 if ending == "stream" else 9999)
    assert found < error(loader(shuffle=True)) + 0.02


@pytest.mark.parametrize(("solver", "slack"), [("proxy", 0.03), ("lp", 0.1)])
def test_a_checkpoint_of_another_solver_or_problem_is_refused(solver, slack, tmp_path):
    module = Scorer()
    train(module, max_epochs=1)
    module.trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    other = Scorer(problem=dr.Problem(dr.demographic_parity(slack)))
    with pytest.raises(dr.DerandError, match="another solver"):
        trainer(dr.Lagrangian(solver), max_epochs=2).fit(other, loader(), ckpt_path=path)


def test_snapshots_are_bounded():
    held = []

    class Watch(L.Callback):
        def on_train_batch_end(self, trainer, *args):
            held.append(len(trainer.callbacks[0].state_dict()["snapshots"]["networks"]))

    lagrangian, _ = train(
        Scorer(mlp()), lagrangian=dr.Lagrangian(every=1, max_snapshots=5), callbacks=[Watch()]
    )
    assert (len(lagrangian.history), max(held)) == (48, 5)
    assert_fair_and_useful(lagrangian)


def test_only_the_networks_that_the_mixture_needs_are_counted_again(monkeypatch):
    counted, count_members = [], snapshots.count_members

    def counting(members, *args):
        counted.append(len(members.bank.networks))
        return count_members(members, *args)

    monkeypatch.setattr(snapshots, "count_members", counting)
    lagrangian, _ = train(Scorer(mlp()), lagrangian=dr.Lagrangian(every=2))
    assert 0 < sum(counted) <= 5 < 24 <= len(lagrangian.ensemble.pool.members.bank.networks)
    assert_fair_and_useful(lagrangian)


def test_divergence_is_named():
    module = Scorer(
        problem=dr.Problem(objective=dr.squared_error()), optimizer=lambda p: torch.optim.SGD(p, 1e6)
    )
    with pytest.raises(dr.DerandError, match=r"diverged: by step \d+.*learning rate"):
        train(module, loader(X, X[:, 0], GROUP))


def test_multipliers_end_with_training():
    module = Scorer()
    train(module, max_epochs=1)
    with pytest.warns(dr.DerandWarning, match="no effect"):
        module.problem(module(X), Y, GROUP)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"solver": "proxi"}, "Did you mean 'proxy'"),
        ({"every": 0}, "every must"),
        ({"max_rows": 1.5}, "max_rows must"),
        ({"step_size": -1}, "step_size must"),
        ({"confidence": 95}, "confidence must"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(dr.DerandError, match=message):
        dr.Lagrangian(**settings)


def test_a_trainer_that_has_finished_says_so_and_keeps_only_the_same_modules_models():
    _, post = train(module := Scorer(), max_epochs=1)
    model = post.models["varbin"]
    for again, expected in ((module, {"varbin": model}), (Scorer(), {})):
        with pytest.warns(dr.DerandWarning, match="took no step"):
            module.trainer.fit(again, loader())
        assert post.models == expected


def test_a_predictor_refuses_a_checkpoint(tmp_path):
    _, post = train(module := Scorer(), max_epochs=1)
    module.trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    with pytest.raises(dr.DerandError, match="without ckpt_path"):
        module.trainer.predict(post.predictor(), loader(), ckpt_path=path)


def test_constraining_on_several_validation_loaders_is_refused():
    with pytest.raises(dr.DerandError, match=r"one validation loader, but fit\(\) has 2"):
        train(Scorer(), loader(), [loader(), loader()], lagrangian=dr.Lagrangian(constrain_on="val"))
