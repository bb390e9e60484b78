"""The table of Trainer features in docs/trainer.md, row by row. Those of DDP are in test_distributed.py."""

from collections import defaultdict
from copy import deepcopy
from functools import partial
from itertools import count
from pathlib import Path

import lightning as L
import pytest
import torch
from helpers import trainer
from lightning.pytorch.callbacks import (
    ModelCheckpoint,
    ModelPruning,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.strategies import FSDPStrategy
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.optim.swa_utils import get_ema_avg_fn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    Sampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)
from training.users import (
    GROUP,
    SLACK,
    Scorer,
    X,
    Y,
    assert_fair_and_useful,
    chance,
    loader,
    mlp,
    spread,
    train,
)

import derand_torch as dr
from derand_torch.training.refusals import check_trainer

pytestmark = pytest.mark.filterwarnings("error:.*never descended")

ROWS = TensorDataset(X, Y, GROUP)
FAVOURED = 1.0 + 4 * (Y == GROUP)


def ship(module, *data, rows=slice(None), **settings):
    """Trains, and checks the ensemble and the shipped model on the `rows` as they really are."""
    strategy = dr.Balanced(clusters=16, strict=True)
    lagrangian, post = train(module, *data, strategies=[strategy], **{"max_epochs": 6} | settings)
    x, y, group = ROWS[rows]
    expected = chance(lagrangian.ensemble, x)
    assert_fair_and_useful(lagrangian, expected, y, group)
    decisions = post.models["balanced"](x)
    assert spread(decisions, group) <= SLACK
    assert (decisions != y).double().mean() <= (expected - y).abs().mean() + 0.02
    return lagrangian, post


def assert_refused(message, module, *data, **settings):
    runner = trainer(dr.Lagrangian(), dr.Derandomize(), max_epochs=1, **settings)
    with pytest.raises(dr.DerandError, match=message):
        runner.fit(module, *data)
    assert runner.global_step == 0


class Oversampler(Sampler):
    def __len__(self):
        return int(FAVOURED.sum())

    def __iter__(self):
        rows = torch.arange(600).repeat_interleave(FAVOURED.long())
        return iter(rows[torch.randperm(len(rows))].tolist())


class Undersampler(Sampler):
    """Every epoch has the second half of the rows, and another part of the first."""

    def __init__(self):
        self.random = torch.Generator().manual_seed(0)

    def __len__(self):
        return 500

    def __iter__(self):
        return iter([*torch.randperm(300, generator=self.random)[:200].tolist(), *range(300, 600)])


SAMPLERS = {
    "drop_last": lambda: loader(batch_size=128, drop_last=True, shuffle=True),
    "weighted": lambda: loader(sampler=WeightedRandomSampler(FAVOURED, 600)),
    "oversampling": lambda: loader(sampler=Oversampler(), batch_size=300),
    "undersampling": lambda: loader(sampler=Undersampler()),
    "batch sampler": lambda: DataLoader(ROWS, batch_sampler=BatchSampler(range(600), 100, False)),
    "list of batches": lambda: DataLoader(
        ROWS, batch_sampler=torch.arange(700).view(7, -1).fmod(600).tolist()
    ),
    "sampler of batches": lambda: loader(
        sampler=BatchSampler(WeightedRandomSampler(FAVOURED, 600), 100, False), batch_size=None
    ),
    "ready batches": lambda: DataLoader([ROWS[i : i + 100] for i in range(0, 600, 100)], batch_size=None),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_samplers(name):
    lagrangian, post = ship(Scorer(), data := SAMPLERS[name]())
    assert lagrangian.history[-1]["step"] == 6 * len(data)
    assert "weighted" not in post.models["balanced"].origin


def test_a_subset_sampler():
    ship(Scorer(), loader(sampler=SubsetRandomSampler(range(500))), rows=slice(500))


def test_loader_subclasses():
    class Rescaling(DataLoader):
        def __init__(self, rows, scale):
            super().__init__(rows, 100, shuffle=True)
            self.scale = scale

        def __iter__(self):
            return ((x / self.scale, y, group) for x, y, group in super().__iter__())

    ship(Scorer(), Rescaling(TensorDataset(64 * X, Y, GROUP), 64))


def test_an_object_that_wraps_a_loader():
    class Rescaling:
        def __init__(self, inner):
            self.inner = inner

        def __iter__(self):
            return ((x / 64, y, group) for x, y, group in self.inner)

    ship(Scorer(), Rescaling(loader(64 * X, Y, GROUP, sampler=WeightedRandomSampler(FAVOURED, 600))))


class Stream(IterableDataset):
    def __init__(self, endless=False):
        self.endless = endless

    def __iter__(self):
        return (ROWS[i % 600] for i in (count() if self.endless else range(600)))


@pytest.mark.parametrize(
    ("stream", "settings"),
    [
        (DataLoader(Stream(), 128, drop_last=True), {}),
        (DataLoader(Stream(), 100, num_workers=1, persistent_workers=True), {}),
        (DataLoader(Stream(endless=True), 100), {"max_steps": 36}),
        (DataLoader(Stream(endless=True), 100), {"limit_train_batches": 6}),
    ],
    ids=["drop_last", "workers", "max_steps", "limit_train_batches"],
)
def test_iterable_datasets(stream, settings):
    ship(Scorer(), deepcopy(stream), **settings)


def test_iterators_are_refused():
    assert_refused("an iterator is used up", Scorer(), iter(loader()))


def test_a_combined_loader_of_one():
    module = Scorer(step=lambda self, batch: self.problem(self(batch["a"][0]), *batch["a"][1:]))
    ship(module, CombinedLoader({"a": loader()}))


@pytest.mark.parametrize("combine", [list, CombinedLoader])
def test_several_loaders_are_refused(combine):
    assert_refused("CombinedLoader, list or dict", Scorer(), combine([loader(), loader()]))


def test_a_step_that_fetches_its_rows_is_refused():
    class Fetching(Scorer):
        def training_step(self, dataloader_iter):
            return super().training_step(next(dataloader_iter)[0], 0)

    assert_refused("dataloader_iter", Fetching(), loader())


def test_reloaded_loaders():
    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return SAMPLERS["weighted" if self.trainer.current_epoch % 2 else "drop_last"]()

    ship(Scorer(), Data(), reload_dataloaders_every_n_epochs=1)


class Hooks:
    """Training rows come 8 times too large, and validation rows 4 times."""

    def train_dataloader(self):
        return loader(8 * X, Y, GROUP)

    def val_dataloader(self):
        return loader(4 * X[:500], Y[:500], GROUP[:500])

    def on_before_batch_transfer(self, batch, _):
        return batch[0] / 2, *batch[1:]

    def transfer_batch_to_device(self, batch, device, _):
        return (batch[0] / 2).to(device), *batch[1:]

    def on_after_batch_transfer(self, batch, _):
        return batch[0] / (2 if self.trainer.training else 1), *batch[1:]


@pytest.mark.parametrize(("constrain_on", "rows"), [("train", 600), ("val", 500)])
@pytest.mark.parametrize("owner", ["module", "data module"])
def test_batch_transfer_hooks(owner, constrain_on, rows):
    if owner == "module":
        parts = type("Hooked", (Hooks, Scorer), {})(), None
    else:
        parts = Scorer(), type("Hooked", (Hooks, L.LightningDataModule), {})()
    lagrangian, _ = ship(
        *parts, rows=slice(rows), lagrangian=dr.Lagrangian(every=6, constrain_on=constrain_on)
    )
    assert torch.equal(lagrangian._data.validation.features(5), X[:500])


def test_augmentation_in_training_step_stays_off_the_validation_rows():
    class Augmenting(Scorer):
        def training_step(self, batch, _):
            return self.problem(self(batch[0] + 0.3 * torch.randn_like(batch[0])), *batch[1:])

        def validation_step(self, batch, _):
            self(batch[0])

    ship(Augmenting(), loader(), loader(), lagrangian=dr.Lagrangian(every=6, constrain_on="val"))


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_precisions(precision):
    _, post = ship(module := Scorer(mlp()), precision=precision)
    for batches in (loader(), DataLoader(X, 100)):
        assert torch.equal(
            torch.cat(module.trainer.predict(post.predictor(), batches)), post.models["balanced"](X)
        )


def shipped_states(post):
    return [network.state_dict() for network in post.models["balanced"].members.bank.trained()]


@pytest.mark.parametrize(
    "averaging",
    [
        partial(WeightAveraging, avg_fn=get_ema_avg_fn(0.5)),
        partial(StochasticWeightAveraging, 0.05, swa_epoch_start=2, device=None),
    ],
    ids=["ema", "swa"],
)
def test_weight_averaging(averaging):
    """Both callbacks leave their average in the module, so the last snapshot must equal that."""
    lagrangian, _ = ship(module := Scorer(mlp()), callbacks=[averaging()])
    last = lagrangian.ensemble.pool.members.bank.trained()[-1]
    torch.testing.assert_close(last(X.double()).float(), module(X))
    torch.manual_seed(0)
    assert ship(Scorer(mlp()))[0].history[3] != lagrangian.history[3]


@pytest.mark.parametrize("permanent", [True, False])
def test_pruning(permanent, tmp_path):
    pruning = ModelPruning(
        "l1_unstructured",
        parameter_names=["weight"],
        amount=0.1,
        use_lottery_ticket_hypothesis=False,
        make_pruning_permanent=permanent,
    )
    _, post = ship(module := Scorer(mlp()), callbacks=[pruning])
    is_pruned = module.net[0].weight == 0
    assert is_pruned.sum() > 10
    assert all(not state["0.weight"][is_pruned].any() for state in shipped_states(post))
    dr.save(post.models["balanced"], tmp_path / "model")
    assert torch.equal(dr.load(tmp_path / "model", network=module)(X), post.models["balanced"](X))


@pytest.mark.parametrize("solver", ["lp", "proxy"])
def test_accumulated_batches_act_as_one_large_one(solver):
    runs = []
    for size in (200, 50):
        torch.manual_seed(0)
        runs.append(dr.Lagrangian(solver, every=3))
        settings = {"accumulate_grad_batches": 200 // size, "max_epochs": 12, "gradient_clip_val": 1}
        ship(Scorer(), loader(batch_size=size), lagrangian=runs[-1], **settings)
    assert [entry["step"] for entry in runs[1].history] == list(range(3, 37, 3))
    assert torch.allclose(runs[0].multipliers, runs[1].multipliers, atol=1e-3)
    assert torch.allclose(chance(runs[0].ensemble, X), chance(runs[1].ensemble, X), atol=1e-3)


def test_manual_optimization():
    class Manual(Scorer):
        def training_step(self, batch, _):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch, 0))
            self.optimizers().step()

    module = Manual()
    module.automatic_optimization = False
    ship(module)


def test_a_fit_after_the_tuner(tmp_path):
    module = Scorer(mlp())
    runner = trainer(lagrangian := dr.Lagrangian(every=6), max_epochs=6, default_root_dir=tmp_path)
    Tuner(runner).lr_find(module, loader(), num_training=8, update_attr=False)
    runner.fit(module, loader())
    assert [point["step"] for point in lagrangian.history] == list(range(6, 37, 6))
    assert_fair_and_useful(lagrangian)


@pytest.mark.parametrize("whole", [False, True], ids=["network", "module"])
def test_compile(whole, tmp_path):
    class Doubling(Scorer):
        def forward(self, x):
            return 2 * self.net(x)

    def build():
        net = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1))
        if whole:
            return torch.compile(Doubling(net), backend="eager")
        return Doubling(torch.compile(net, backend="eager"))

    _, post = ship(module := build(), max_epochs=4)
    dr.save(post.models["balanced"], tmp_path / "model")
    for network in (module, build()):
        assert torch.equal(dr.load(tmp_path / "model", network=network)(X), post.models["balanced"](X))


@pytest.mark.parametrize("solver", ["lp", "proxy"])
def test_resuming_midway_or_at_the_end_gives_exactly_the_same_model(solver, tmp_path):
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1, every_n_epochs=4)
    settings = {"callbacks": [saver], "enable_checkpointing": True, "max_epochs": 8}
    whole, first = ship(Scorer(mlp()), loader(), lagrangian=dr.Lagrangian(solver, every=5), **settings)
    for epoch in (3, 7):
        resumed, second = dr.Lagrangian(solver, every=5), dr.Derandomize(*first._strategies.values())
        runner = trainer(second, resumed, max_epochs=8)
        runner.fit(Scorer(mlp()), loader(), ckpt_path=tmp_path / f"epoch={epoch}.ckpt", weights_only=True)
        assert resumed.history == whole.history
        assert torch.equal(resumed.ensemble.weights, whole.ensemble.weights)
        assert torch.equal(second.models["balanced"](X), first.models["balanced"](X))


@pytest.mark.filterwarnings("ignore:The checkpoint holds no deterministic models")
def test_a_fit_after_validating_a_checkpoint_starts_afresh(tmp_path):
    class Validating(Scorer):
        def validation_step(self, batch, _):
            pass

    train(earlier := Validating(), max_epochs=2)
    earlier.trainer.save_checkpoint(tmp_path / "earlier.ckpt")
    runner = trainer(lagrangian := dr.Lagrangian(every=3), dr.Derandomize(), max_epochs=1)
    runner.validate(Validating(), loader(), ckpt_path=tmp_path / "earlier.ckpt", verbose=False)
    runner.fit(Validating(), loader())
    assert [point["step"] for point in lagrangian.history] == [3, 6]


def test_checkpoints_with_objects_among_the_hyperparameters(tmp_path):
    module = Scorer(nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1)))
    module.save_hyperparameters({"root": Path("data"), "counts": defaultdict(int, rows=600)})
    _, post = ship(module, callbacks=[saver := ModelCheckpoint(tmp_path)], enable_checkpointing=True)
    assert torch.equal(dr.load(saver.best_model_path, network=module)(X), post.models["balanced"](X))


def test_spawning_and_sharding_strategies_are_refused():
    spawning = trainer(strategy="ddp_notebook", devices=2)
    spawning.strategy._configure_launcher()
    with pytest.raises(dr.DerandError, match=r"notebook use Trainer\(devices=1\)"):
        check_trainer(spawning)
    sharding = trainer()
    sharding._accelerator_connector.strategy = FSDPStrategy()  # Lightning builds it only for GPUs
    with pytest.raises(dr.DerandError, match="FSDPStrategy shards the weights"):
        check_trainer(sharding)
