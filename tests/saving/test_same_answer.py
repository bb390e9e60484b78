"""A row's decision depends on nothing but the row."""

import os
import subprocess
import sys
from copy import deepcopy

import pytest
import safetensors.torch
import torch
from helpers import fit
from torch import nn

import derand_torch as dr
from derand_torch.export.graphs import export_onnx, export_torch, onnx_graph
from derand_torch.saving.model import Model

NAMES = ["Threshold", "Hashing", "VarBin", "BestIterate", "Draw", "LSH", "Balanced", "Auto"]
STRATEGIES = [getattr(dr, name)() for name in NAMES]
every_strategy = pytest.mark.parametrize("strategy", STRATEGIES, ids=lambda strategy: strategy.name)
both_banks = pytest.mark.parametrize("bank", ["linear", "mlp"])

IN_NEW_PROCESS = """
import sys, pathlib, safetensors.torch as st, derand_torch as dr
folder = pathlib.Path(sys.argv[1])
x = st.load_file(folder / "x")["x"]
st.save_file({each.name: dr.load(each)(x) for each in (folder / "models").iterdir()}, folder / "decisions")
"""


def in_batches(model, x, size):
    return torch.cat([model(batch) for batch in x.split(size)])


def with_two_threads(model, x):
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        return model(x)
    finally:
        torch.set_num_threads(before)


def in_new_process(models, x, folder):
    for name, model in models.items():
        dr.save(model, folder / "models" / name)
    safetensors.torch.save_file({"x": x}, folder / "x")
    subprocess.run([sys.executable, "-c", IN_NEW_PROCESS, folder], check=True)
    return safetensors.torch.load_file(folder / "decisions")


def graphs_of(model, folder):
    export_torch(Model(model), folder / "model.pt2")
    export_onnx(Model(model), folder / "model.onnx")
    return torch.export.load(folder / "model.pt2").module(), onnx_graph(folder / "model.onnx")


@every_strategy
@both_banks
def test_batch_order_threads_and_dtype_do_not_matter(build, x, strategy, bank):
    model, x = build(strategy, bank=bank), x[:150]
    expected, order = model(x), torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    assert 0 < expected.sum() < len(x)
    assert torch.equal(in_batches(model, x, 1), expected)
    assert torch.equal(in_batches(model, x, 7), expected)
    assert torch.equal(model(x.repeat(60, 1)), expected.repeat(60))
    assert torch.equal(model(x[order]), expected[order])
    assert torch.equal(with_two_threads(model, x), expected)
    assert torch.equal(model(x.double()), expected)
    assert torch.equal(deepcopy(model).half().train()(x), expected)
    assert torch.equal(model.explain(x).decision, expected)
    assert model(x[:0]).shape == (0,)


def test_a_new_process_decides_alike(build, x, tmp_path):
    models = {f"{s.name}-{bank}": build(s, bank=bank) for s in STRATEGIES for bank in ("linear", "mlp")}
    models |= {
        kind: build(dr.VarBin(clustering="kmeans"), kind) for kind in ("heads", "multiclass", "regression")
    }
    decisions = in_new_process(models, x, tmp_path)
    assert [name for name, model in models.items() if not torch.equal(decisions[name], model(x))] == []


@every_strategy
@both_banks
def test_no_tensor_stays_behind_on_the_cpu(build, x, strategy, bank):
    decisions = build(strategy, bank=bank)(x.to("meta"))
    assert (decisions.device.type, decisions.shape) == ("meta", (len(x),))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@every_strategy
@both_banks
def test_a_gpu_decides_alike(build, x, strategy, bank):
    model = build(strategy, bank=bank)
    assert torch.equal(deepcopy(model).cuda()(x.cuda()).cpu(), model(x))


def test_rows_on_a_linear_members_boundary(tmp_path):
    torch.manual_seed(0)
    member, x = nn.Linear(100, 1).requires_grad_(False), torch.randn(1500, 100)
    model = dr.Derandomize(dr.Threshold()).fit([member], [1], x)["threshold"]
    weight, x = member.weight.double(), x.double()
    x = (x - (x @ weight.T + member.bias) * weight / weight.square().sum()).float()
    expected = model(x)
    assert member(x).abs().max() < 1e-5
    assert 0.3 < expected.double().mean() < 0.7
    assert torch.equal(with_two_threads(model, x.double()), expected)
    for runtime in (model, *graphs_of(model, tmp_path)):
        for size in (1, 7, len(x)):
            assert torch.equal(in_batches(runtime, x, size), expected)


@pytest.mark.parametrize(
    ("strategy", "kind", "bank"),
    [
        (dr.Hashing(), "binary", "linear"),
        (dr.LSH(), "multiclass", "mlp"),
        (dr.VarBin(), "heads", "linear"),
        (dr.Balanced(clustering="kmeans"), "binary", "mlp"),
        (dr.Threshold(), "regression", "linear"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_graphs_decide_alike(build, x, tmp_path, strategy, kind, bank):
    model, x = build(strategy, kind, bank), x.clone()
    if bank == "linear":
        x[:6, 0] = torch.tensor([-0.0, torch.nan, torch.inf, -torch.inf, 1e-42, 3e38])
    for graph in graphs_of(model, tmp_path):
        for size in (1, 7, len(x)):
            assert torch.equal(in_batches(graph, x[: 50 * size], size), model(x[: 50 * size]))
    assert os.fsencode(dr.__path__[0]) not in (tmp_path / "model.onnx").read_bytes()


def test_onnx_runtime_runs_layers_that_it_lacks_in_float64(x, tmp_path):
    torch.manual_seed(0)
    layers = nn.Unflatten(1, (1, 5)), nn.Conv1d(1, 2, 2), nn.GELU(), nn.Flatten(), nn.Linear(8, 1, bias=False)
    model = dr.Derandomize(dr.Threshold()).fit([nn.Sequential(*layers)], [1], x)["threshold"]
    export_onnx(Model(model), tmp_path / "model.onnx")
    assert 0 < model(x).sum() < len(x)
    assert torch.equal(onnx_graph(tmp_path / "model.onnx")(x), model(x))


def test_graphs_take_the_key(build, x, tmp_path):
    model, key = build(dr.Hashing(), keyed=True), torch.arange(len(x)) * 2**50
    assert not torch.equal(model(x, key=key), model(x, key=key + 1))
    for graph in graphs_of(model, tmp_path):
        assert torch.equal(graph(x, key), model(x, key=key))
    for wrong in (None, key[1:], key.float()):
        with pytest.raises(dr.DerandError, match="key"):
            model(x, key=wrong)


class Fickle(nn.Module):
    """A network that tracing misrepresents."""

    def forward(self, x):
        return x[:, 0] if torch.compiler.is_exporting() else x[:, 1]


def test_a_graph_that_differs_is_not_written(x, tmp_path):
    model = dr.Derandomize(dr.Threshold()).fit([Fickle()], [1], x)["threshold"]
    with pytest.raises(dr.DerandError, match="differs from the model"):
        export_torch(Model(model), tmp_path / "model.pt2")
    assert not any(tmp_path.iterdir())


@pytest.mark.skipif(not os.environ.get("DERAND_TEST_FULL"), reason="takes minutes; set DERAND_TEST_FULL=1")
@pytest.mark.parametrize("module", ["Linear", "MLP"])
def test_every_strategy_on_all_of_adult(adult, module, tmp_path):
    torch.manual_seed(0)
    train, x = adult.splits["train"], torch.cat([split.x for split in adult.splits.values()])
    scorer = getattr(dr, module)(dr.Problem(dr.equalized_odds(0.02), levels=adult.schema.levels), train.x)
    models = fit(scorer, (train.x, train.labels.y, train.labels.attributes), *STRATEGIES, steps=300)[1].models
    elsewhere = in_new_process(models, x, tmp_path)
    for name, model in models.items():
        answers = [elsewhere[name], with_two_threads(model, x), model(x.double())]
        answers += [in_batches(model, x, size) for size in (1, 7)]
        answers += [
            in_batches(graph, x, size) for graph in graphs_of(model, tmp_path) for size in (7, len(x))
        ]
        assert [int((answer != model(x)).sum()) for answer in answers] == [0] * len(answers), name
