"""Odd batches, and the sample that stands for more rows than memory holds."""

import pytest
import torch
from helpers import people, trainer
from training.users import GROUP, Scorer, X, Y, assert_fair_and_useful, chance, loader, mlp, train

import derand_torch as dr
from derand_torch.fitting.sampling import gather
from derand_torch.kernels.inputs import Inputs
from derand_torch.rates.labels import Labels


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
