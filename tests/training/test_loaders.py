"""However rows are served, the rates are those of each row once."""

from itertools import count

import lightning as L
import pytest
import torch
from helpers import people, trainer
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)  # fmt: skip
from training.users import GROUP, Scorer, X, Y, assert_fair_and_useful, chance, loader, mlp, train

import derand_torch as dr
from derand_torch.fitting.sampling import gather
from derand_torch.kernels.inputs import Inputs
from derand_torch.rates.labels import Labels

ROWS = TensorDataset(X, Y, GROUP)


class Stream(IterableDataset):
    def __init__(self, endless=False):
        self.endless = endless

    def __iter__(self):
        return (ROWS[i % 600] for i in (count() if self.endless else range(600)))


LOADERS = {
    "drop_last": lambda: loader(batch_size=128, drop_last=True, shuffle=True),
    "weighted": lambda: loader(sampler=WeightedRandomSampler(1.0 + Y, 600)),
    "stream": lambda: DataLoader(Stream(), 128, drop_last=True),
    "batch sampler": lambda: DataLoader(ROWS, batch_sampler=BatchSampler(range(600), 100, False)),
    "ready batches": lambda: DataLoader([ROWS[i : i + 100] for i in range(0, 600, 100)], batch_size=None),
    "persistent workers": lambda: DataLoader(Stream(), 100, num_workers=1, persistent_workers=True),
}


@pytest.mark.parametrize("name", LOADERS)
def test_every_row_counts_once(name):
    data = LOADERS[name]()
    lagrangian, _ = train(Scorer(), data)
    assert_fair_and_useful(lagrangian)
    assert lagrangian.history[-1]["step"] == 8 * sum(1 for _ in data)


def test_a_subset_sampler_keeps_other_rows_out():
    lagrangian, _ = train(Scorer(), loader(sampler=SubsetRandomSampler(range(500))))
    assert_fair_and_useful(lagrangian, chance(lagrangian.ensemble, X[:500]), Y[:500], GROUP[:500])


@pytest.mark.parametrize("limit", [{"max_steps": 48}, {"limit_train_batches": 6}])
def test_an_endless_stream_is_read_as_far_as_training_goes(limit):
    assert_fair_and_useful(train(Scorer(), DataLoader(Stream(endless=True), 100), **limit)[0])


@pytest.mark.parametrize("solver", ["lp", "proxy"])
@pytest.mark.parametrize("outputs", [1, 2])
def test_batches_that_lack_a_group_or_have_one_row(solver, outputs):
    losses = []

    def step(self, batch):
        losses.append(self.problem(self(batch[0]).squeeze(), *batch[1:]))
        return losses[-1]

    rows = GROUP[:501].argsort(stable=True)
    x, y, group = X[rows], Y[rows], GROUP[rows]
    module, lagrangian = Scorer(mlp(outputs), step=step), dr.Lagrangian(solver, every=3)
    train(module, loader(x, y, group), lagrangian=lagrangian, max_epochs=12)
    assert len(losses) == 12 * 6
    assert torch.stack(losses).isfinite().all()
    assert_fair_and_useful(lagrangian, chance(lagrangian.ensemble, x), y, group)


def test_a_data_module_with_its_transfer_hook_and_validation_rows():
    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return loader(X * 8, Y, GROUP)

        def val_dataloader(self):
            return loader(X[:250] * 8, Y[:250], GROUP[:250])

        def on_after_batch_transfer(self, batch, _):
            return batch[0] / 8, *batch[1:]

    lagrangian, _ = train(Scorer(), Data())
    assert_fair_and_useful(lagrangian)
    assert torch.equal(lagrangian._data.validation.features(5), X[:250])


@pytest.mark.parametrize(
    ("data", "message"),
    [(lambda: [loader(), loader()], "one loader"), (lambda: (b for b in loader()), "used up")],
)
def test_loaders_that_cannot_be_read_again_are_refused(data, message):
    with pytest.raises(dr.DerandError, match=message):
        train(Scorer(), data())


def test_confidence_without_validation_rows_is_refused_before_training():
    runner = trainer(dr.Lagrangian(confidence=0.9), max_epochs=1)
    with pytest.raises(dr.DerandError, match="validation loader"):
        runner.fit(Scorer(), loader())
    assert runner.global_step == 0


@pytest.mark.parametrize("net", [lambda: None, mlp], ids=["linear", "mlp"])
def test_snapshots_are_compared_on_a_sample_but_the_ensemble_is_weighed_on_all_rows(net):
    lagrangian, _ = train(Scorer(net()), lagrangian=dr.Lagrangian(every=2, max_rows=200))
    assert len(lagrangian._data.rows) < 300
    assert_fair_and_useful(lagrangian)


def test_a_sample_keeps_rare_groups_and_the_count_of_each():
    x, y, group = people(5000)
    group[:3] = 7
    batches = [
        (Inputs((x[i : i + 64],)), Labels.of(y[i : i + 64], group[i : i + 64])) for i in range(0, 5000, 64)
    ]
    labels = gather(batches, max_rows=300).labels
    assert len(labels) < 400
    kept = torch.bincount(2 * labels.attributes["group"] + labels.y, labels.weight)
    assert torch.allclose(kept, torch.bincount(2 * group + y).double())
