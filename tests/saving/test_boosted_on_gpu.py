"""Boosted models decide on CUDA exactly as on the CPU."""

from copy import deepcopy

import pandas as pd
import pytest
import torch
from helpers import people
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression

import derand_torch as dr

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
NAMES = ["Threshold", "Hashing", "VarBin", "BestIterate", "Draw", "LSH", "Balanced", "Auto"]


def applicants(rows, seed):
    x, y, group = people(rows, seed)
    frame = pd.DataFrame(x[:, :4].numpy(), columns=["income", "savings", "age", "debt"])
    frame["job"] = pd.cut((x[:, 4] + x[:, 1]).numpy(), [-99, -2, -1, 0, 1, 2, 99], labels=list("abcdef"))
    return frame, y.numpy(), group.numpy()


def assert_alike_on_cuda(classifier, classes=2):
    frame, y, group = applicants(1500, seed=0)
    y = y if classes == 2 else y + (frame["age"] > 0.5).to_numpy()
    model = classifier.fit(frame, y, sensitive_features=group)._as_model()
    x, _ = model.encode(applicants(30_000, seed=1)[0])
    x[0], x[1], x[2] = torch.nan, torch.inf, -0.0
    on_cpu, on_gpu = model.module, deepcopy(model.module).cuda()

    expected = on_cpu.explain(x)
    assert len(expected.decision.unique()) == classes
    assert torch.equal(on_gpu.members.bank.scorer(x.cuda()).cpu(), on_cpu.members.bank.scorer(x))
    for found, column in zip(on_gpu.explain(x.cuda()), expected, strict=True):
        assert torch.equal(found.cpu(), column)
    for module in (on_gpu, on_cpu):  # the second moves itself for each call
        for rows in (0, 1, 7, len(x)):
            decisions = module(x[:rows].cuda())
            assert decisions.is_cuda
            assert torch.equal(decisions.cpu(), expected.decision[:rows])


@pytest.mark.parametrize("name", NAMES)
def test_a_gpu_decides_alike_with_every_strategy(name):
    assert_alike_on_cuda(dr.Classifier(constraints=[dr.equalized_odds(0.02)], strategy=getattr(dr, name)()))


def test_a_gpu_decides_alike_among_three_classes():
    assert_alike_on_cuda(dr.Classifier(constraints=[dr.demographic_parity(0.05)]), classes=3)


@pytest.mark.parametrize(
    "estimator",
    [HistGradientBoostingClassifier(max_iter=20, max_leaf_nodes=40), LogisticRegression()],
    ids=["trees of several words", "linear"],
)
def test_a_gpu_decides_alike_with_a_converted_model(estimator):
    assert_alike_on_cuda(dr.Classifier(estimator, [dr.equalized_odds(0.02)]))
