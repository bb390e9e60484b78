"""A shipped network's precision and score, and the way to it from a checkpoint."""

from contextlib import contextmanager

import pytest
import torch
from helpers import people, trainer
from hydra.utils import instantiate
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.metrics import precision_recall_curve, roc_auc_score
from torch import nn
from training.users import GROUP, SLACK, Net, Scorer, X, Y, loader, mlp, spread, train

import derand_torch as dr

NEW = people(5000, seed=1)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def convolutional(outputs=1):
    return nn.Sequential(nn.Conv1d(1, 16, 3), nn.Tanh(), nn.Flatten(), nn.Linear(48, outputs))


def fit_images(folder, outputs=1, **settings):
    torch.manual_seed(0)
    post = dr.Derandomize(dr.Hashing(), dr.Balanced(clusters=16, strict=True), dtype=torch.float32)
    saver = ModelCheckpoint(folder, "{epoch}", save_top_k=-1, every_n_epochs=3)
    runner = trainer(dr.Lagrangian(every=4), post, saver, max_epochs=6, enable_checkpointing=True, **settings)
    runner.fit(Scorer(convolutional(outputs)), loader(X[:, None], Y, GROUP, shuffle=True))
    return post.models


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture(scope="module")
def models(folder):
    return fit_images(folder)


def alone(network, x, **settings):
    return dr.Derandomize(dr.Threshold(), **settings).fit([network], [1], x)["threshold"]


def types_in(model):
    return {each.dtype for each in model.members.bank.parameters()}


def test_float32_meets_the_constraints_and_is_saved_as_it_is(models, tmp_path):
    assert spread(models["balanced"](X[:, None]), GROUP) <= SLACK
    dr.save(models["balanced"], tmp_path / "model")
    loaded = dr.load(tmp_path / "model", network=convolutional())
    assert types_in(models["balanced"]) == types_in(loaded.module) == {torch.float32}
    assert torch.equal(loaded(NEW[0][:, None]), models["balanced"](NEW[0][:, None]))
    assert types_in(alone(convolutional(), X[:, None])) == {torch.float64}


def test_float64_can_be_asked_of_a_network_with_frozen_weights():
    network = mlp()
    network[0].requires_grad_(False)
    trainer(dr.Lagrangian(), post := dr.Derandomize(dtype="float64"), max_epochs=3).fit(
        Scorer(network), loader()
    )
    assert types_in(post.models["varbin"]) == {torch.float64}


def test_rows_within_rounding_of_the_boundary_are_counted():
    network = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Identity())
    nn.init.ones_(network[0].weight)
    x = torch.tensor([[-1.0], [-1e-3], [-1e-7], [0.0], [1e-6], [1e-4], [1.0]])
    with pytest.warns(dr.DerandWarning, match="3 of 7 training rows lie within float32 rounding"):
        assert alone(network, x, dtype=torch.float32).origin["within_rounding"] == 3


def test_a_network_that_changes_its_input_in_place_leaves_the_rows_alone():
    network = Net(lambda self, x: self.layer(x.sub_(1)), layer=nn.Linear(5, 1))
    model = alone(network, X.clone(), dtype=torch.float32)
    x = X.clone()
    assert torch.equal(model(x), (network.layer(X - 1)[:, 0] > 0).long())
    assert torch.equal(x, X)


def test_dtype_can_still_name_a_strategy_and_cannot_be_half():
    assert list(dr.Derandomize(dtype=dr.Threshold()).fit([mlp()], [1], X)) == ["dtype"]
    with pytest.raises(dr.DerandError, match=r"dtype is torch\.float32 or torch\.float64"):
        dr.Derandomize(dtype=torch.bfloat16)


@contextmanager
def coarse_products():
    torch.set_float32_matmul_precision("medium")
    try:
        yield
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_the_callers_autocast_and_tf32_change_no_decision(device):
    network = nn.Sequential(nn.Linear(5, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1))
    x = NEW[0].to(device)
    network.to(device)[-1].bias.data -= network(x).median().item()
    model = alone(network, x[:100], dtype=torch.float32)
    expected = model(x)
    with coarse_products(), torch.autocast(device, torch.bfloat16):
        assert not torch.equal((network(x)[:, 0] > 0).long(), expected)
        assert torch.equal(model(x), expected)


def test_a_shipped_network_runs_without_tf32():
    seen = set()

    def run(self, x):
        seen.add((torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision))
        return self.layer(x)

    model = alone(Net(run, layer=nn.Linear(5, 1)), X, dtype=torch.float32)
    seen.clear()
    with coarse_products():
        model(X)
    assert seen == {("ieee", "ieee")}


@needs_cuda
def test_float32_from_a_gpu_decides_alike_on_the_cpu(tmp_path):
    model = fit_images(tmp_path, accelerator="cuda", devices=1, precision="16-mixed")["balanced"]
    decisions = model(X[:, None].cuda()).cpu()
    assert spread(decisions, GROUP) <= SLACK
    assert (decisions != model(X[:, None])).sum() <= model.origin["within_rounding"]
    loaded = dr.load(tmp_path / "epoch=5.ckpt", network=convolutional())
    assert torch.equal(loaded(X[:, None]), model(X[:, None]))


@pytest.mark.parametrize("outputs", [1, 2])
def test_the_score_ranks_new_rows_and_is_calibrated_on_the_training_rows(outputs, tmp_path):
    model = fit_images(tmp_path, outputs)["balanced"]
    x, y, _ = NEW
    score = model.predict_score(x[:, None])
    assert roc_auc_score(y, score) > roc_auc_score(y, model(x[:, None])) + 0.03
    fitted = model.predict_score(X[:, None])
    assert all(abs((fitted - Y)[rows].mean()) < 0.05 for rows in fitted.argsort().chunk(4))
    loaded = dr.load(tmp_path / "epoch=5.ckpt", network=convolutional(outputs))
    assert loaded.predict_score(x[:, None]) == pytest.approx(score.numpy(), abs=1e-7)


def test_a_loaded_network_of_several_inputs_has_a_score(tmp_path):
    class Joining(nn.Linear):
        def forward(self, a, b):
            return super().forward(torch.cat([a, b], dim=1))

    network = Joining(5, 1)
    a, b = X.split([2, 3], dim=1)
    model = dr.Derandomize().fit([network], [1], (a, b), Y, GROUP, problem=Scorer().problem)["varbin"]
    dr.save(model, tmp_path / "model")
    loaded = dr.load(tmp_path / "model", network=network)
    for rows in ((a, b), {"a": a, "b": b}):
        assert loaded.predict_score(rows) == pytest.approx(model.predict_score(a, b).numpy(), abs=1e-7)


def test_a_checkpoint_gives_the_shipped_model(models, folder):
    x = NEW[0][:, None]
    last = dr.load(folder / "epoch=5.ckpt", network=convolutional())
    assert (last.strategy, str(last.problem)) == ("balanced", str(Scorer().problem))
    assert torch.equal(last(x), models["balanced"](x))
    named = dr.load(folder / "epoch=5.ckpt", network=Scorer(convolutional()), strategy="hashing")
    assert torch.equal(named(x), models["hashing"](x))


@pytest.mark.usefixtures("models")
def test_a_checkpoint_that_cannot_give_one_says_why(folder, tmp_path):
    with pytest.raises(dr.DerandError, match=r"holds no deterministic models.*fit\(module"):
        dr.load(folder / "epoch=2.ckpt")
    with pytest.raises(dr.DerandError, match="Did you mean 'hashing'"):
        dr.load(folder / "epoch=5.ckpt", strategy="hashin")
    with pytest.raises(dr.DerandError, match="network="):
        dr.load(folder / "epoch=5.ckpt")
    whole = (folder / "epoch=5.ckpt").read_bytes()
    for content in (b"", b"text", whole[: len(whole) // 2]):
        (tmp_path / "cut.ckpt").write_bytes(content)
        with pytest.raises(dr.DerandError, match="is damaged"):
            dr.load(tmp_path / "cut.ckpt")


@pytest.mark.parametrize("outputs", [1, 2])
def test_recall_under_a_floor_on_precision_is_that_of_cross_entropy_at_its_best_threshold(outputs):
    def margin(scores):
        return scores[:, 0] if outputs == 1 else scores.diff()[:, 0]

    def cross_entropy(self, batch):
        return nn.functional.binary_cross_entropy_with_logits(margin(self(batch[0])), batch[1].float())

    torch.manual_seed(0)
    trainer(max_epochs=8).fit(plain := Scorer(mlp(outputs), step=cross_entropy), loader())
    precisions, recalls, _ = precision_recall_curve(Y, margin(plain(X)).detach())
    torch.manual_seed(0)
    problem = dr.Problem(dr.precision() >= 0.9, objective="maximize recall()")
    decisions = train(Scorer(mlp(outputs), problem), loader(), strategies=[dr.Auto()])[1].models["auto"](X)
    assert Y[decisions == 1].double().mean() >= 0.9
    assert decisions[Y == 1].double().mean() >= recalls[precisions > 0.9].max()


@pytest.mark.parametrize("unit", [1e-6, 1e8])
def test_a_regression_ships_its_best_snapshot_in_any_unit(unit):
    def step(self, batch):
        values = self(batch[0])
        return self.problem(values, batch[1], loss=((values[:, 0] - batch[1]) / unit).square().mean())

    y = unit * (X[:, 0] + X[:, 1])
    network = Net(lambda self, x: unit * self.layer(x), layer=nn.Linear(5, 1))
    module = Scorer(network, dr.Problem(objective=dr.squared_error()), step)
    lagrangian, post = train(module, loader(X, y), strategies=[dr.Hashing()])
    best = min(point["snapshot/objective"] for point in lagrangian.history)
    assert (post.models["hashing"](X) - y).square().mean() < 1.01 * best


def test_hydra_instantiates_a_list_of_strategies_and_a_dtype():
    using = [{"_target_": "derand_torch.VarBin", "seed": 1}, {"_target_": "derand_torch.Threshold"}]
    post = instantiate({"_target_": "derand_torch.Derandomize", "using": using, "dtype": "float32"})
    assert post._strategies == {"varbin": dr.VarBin(seed=1), "threshold": dr.Threshold()}
    assert types_in(post.fit([mlp()], [1], X)["varbin"]) == {torch.float32}


def test_a_strategy_that_returns_a_module_of_its_own_is_refused_before_training():
    class Wrapping(dr.Strategy):
        def fit(self, ensemble, data):
            return nn.Sequential(self.member(ensemble, 0))

    runner = trainer(dr.Lagrangian(), dr.Derandomize(Wrapping()), max_epochs=1)
    with pytest.raises(dr.DerandError, match="returned a Sequential"):
        runner.fit(Scorer(), loader())
    assert runner.global_step == 0
