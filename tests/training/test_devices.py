"""A training step stays on its device. Meta tensors hold no values, so reading one would raise."""

import pytest
import torch
from helpers import trainer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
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
from derand_torch.fitting.networks import distributed
from derand_torch.fitting.networks.descent import SOLVERS
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import Labels
from derand_torch.rates.problem import intercept

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
TASKS = {
    "binary": (["equalized_odds()", "precision() >= 0.7"], Y, 1),
    "classes": (["demographic_parity()"], Y + GROUP, 3),
    "regression": (["gap(share(0.2, 0.5)) <= 0.1"], X[:, 0].sigmoid(), 1),
}


class Devices(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        tensors = (each for each in tree_leaves((args, kwargs, result)) if isinstance(each, torch.Tensor))
        self.seen |= {tensor.device.type for tensor in tensors}
        return result


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("name", ["lp", "proxy"])
@pytest.mark.parametrize("own_loss", [False, True])
def test_a_step_makes_no_cpu_tensor_and_reads_no_value(task, name, own_loss):
    constraints, y, width = TASKS[task]
    problem, labels = dr.Problem(constraints), Labels.of(y, GROUP)
    solver = SOLVERS[name](CompiledProblem.of(problem, width, labels), labels)
    vars(solver).update(
        {k: v.to("meta") for k, v in vars(solver).items() if torch.is_tensor(v)}, device="meta"
    )
    intercept(problem, solver.loss)
    scores, y, group = (
        torch.zeros(600, width, device="meta", requires_grad=True),
        y.to("meta"),
        GROUP.to("meta"),
    )

    def step():
        problem(scores, y, group, loss=scores.sum() if own_loss else None).backward()
        solver.step(distributed.total)

    step()  # the first one moves the look-up tables
    with Devices() as devices:
        step()
    assert devices.seen == {"meta"}


@needs_cuda
@pytest.mark.parametrize("solver", ["lp", "proxy"])
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_training_on_a_gpu_gives_a_model_that_decides_alike_on_the_cpu(solver, precision):
    settings = {"accelerator": "cuda", "devices": 1, "precision": precision, "max_epochs": 12}
    lagrangian, post = train(Scorer(mlp()), lagrangian=dr.Lagrangian(solver, every=3), **settings)
    assert torch.equal(post.models["varbin"](X.cuda()).cpu(), post.models["varbin"](X))
    lagrangian.ensemble.members.cpu()
    assert_fair_and_useful(lagrangian, chance(lagrangian.ensemble, X))


@pytest.fixture
def deterministic_until_the_end():
    """A Trainer leaves its `deterministic` set for the whole process."""
    yield
    torch.use_deterministic_algorithms(False)


@needs_cuda
@pytest.mark.parametrize("solver", ["lp", "proxy"])
@pytest.mark.usefixtures("deterministic_until_the_end")
def test_deterministic_training_on_a_gpu_repeats_itself_on_a_sample(solver):
    def decisions():
        torch.manual_seed(0)
        lagrangian = dr.Lagrangian(solver, every=3, max_rows=400)
        strategies = [dr.VarBin(), dr.VarBin(clustering="kmeans"), dr.Balanced(clusters=8), dr.Auto()]
        post = dr.Derandomize(**dict(zip("abcd", strategies, strict=True)))
        runner = trainer(lagrangian, post, accelerator="cuda", devices=1, deterministic=True, max_epochs=8)
        runner.fit(Scorer(mlp()), loader(shuffle=True))
        assert len(lagrangian._data.rows.labels) < len(X)
        return torch.stack([model(X.cuda()).cpu() for model in post.models.values()])

    first = decisions()
    assert torch.equal(decisions(), first)
    assert (first != Y).double().mean() < 0.35


@needs_cuda
@pytest.mark.parametrize("solver", ["lp", "proxy"])
def test_training_on_a_gpu_meets_the_weighted_constraint(solver):
    weight = torch.where(X[:, 2] > 0, 1.0, 8.0) * torch.where((Y == 1) & (GROUP == 0), 4.0, 1.0)
    module = Scorer(step=lambda self, b: self.problem(self(b[0]), *b[1:3], sample_weight=b[3]))
    settings = {"accelerator": "cuda", "devices": 1, "max_epochs": 12, "strategies": [dr.Auto()]}
    _, post = train(
        module, loader(X, Y, GROUP, weight), lagrangian=dr.Lagrangian(solver, every=3), **settings
    )
    decided = post.models["auto"](X.cuda()).cpu().double()
    weighted = [(decided * weight)[own].sum() / weight[own].sum() for own in (GROUP == 0, GROUP == 1)]
    assert abs(weighted[0] - weighted[1]) <= SLACK
    assert spread(decided, GROUP) > 0.1


@needs_cuda
def test_metrics_on_a_gpu():
    on_cpu, on_gpu = (dr.Violation(dr.Problem(dr.equalized_odds())).to(device) for device in ("cpu", "cuda"))
    assert on_gpu(X[:, 0].cuda(), Y.cuda(), GROUP.cuda()).item() == on_cpu(X[:, 0], Y, GROUP).item()
