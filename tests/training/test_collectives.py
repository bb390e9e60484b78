"""NCCL adds up only tensors on the process's own GPU. gloo takes any, so runs on CPUs hide a wrong one."""

from collections import Counter
from functools import partial

import pytest
import torch
import torch.distributed as dist
from helpers import trainer
from torch.utils._pytree import tree_leaves
from torch.utils.data import WeightedRandomSampler
from training.pretend import Pretend
from training.users import Scorer, X, Y, loader, mlp

import derand_torch as dr
from derand_torch.fitting.networks import distributed


class LikeNCCL:
    """Stands for `torch.distributed` in a world of one. It has no collectives but those that it checks."""

    def __init__(self, device):
        self.device = device
        self.calls = Counter()

    def get_world_size(self):
        return 1

    def all_reduce(self, tensor):
        self.calls["reduce"] += 1
        assert tensor.device == self.device

    def broadcast_object_list(self, objects):
        self.calls["objects"] += 1
        # Any other would be unpickled on the sender's GPU.
        assert all(leaf.is_cpu for leaf in _tensors_in(objects))

    def all_gather_object(self, objects, own):
        objects[:] = [own]
        self.broadcast_object_list(objects)


def _tensors_in(value):
    for leaf in tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif hasattr(leaf, "__dict__"):
            yield from _tensors_in(vars(leaf))


def fit(make_trainer, solver, ckpt_path=None):
    """On a sample and from a sampler, since those take every collective that there is."""
    torch.manual_seed(0)
    post = dr.Derandomize()
    runner = make_trainer(dr.Lagrangian(solver, every=3, max_rows=300), post, max_epochs=2)
    data = loader(sampler=WeightedRandomSampler(1.0 + Y, 600), batch_size=200)
    runner.fit(Scorer(mlp()), data, ckpt_path=ckpt_path)
    return runner, post.models["varbin"]


@pytest.mark.parametrize("solver", ["lp", "proxy"])
@pytest.mark.parametrize("is_finished", [False, True], ids=["training", "resumed at its end"])
def test_every_collective_gets_tensors_on_the_right_device(solver, is_finished, monkeypatch, tmp_path):
    runner, expected = fit(trainer, solver)
    runner.save_checkpoint(path := tmp_path / "last.ckpt")
    with Pretend(float64=True) as pretend:
        monkeypatch.setattr(distributed, "dist", nccl := LikeNCCL(pretend.device))
        monkeypatch.setattr(distributed, "several", lambda: True)
        _, model = fit(pretend.trainer, solver, path if is_finished else None)
        decisions = model(X.to(pretend.device)).cpu()
    assert nccl.calls.keys() == {"reduce", "objects"}
    assert torch.equal(decisions, expected(X))


@pytest.fixture
def nccl_of_one(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(distributed, "several", lambda: True)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.skipif(not (torch.cuda.is_available() and dist.is_nccl_available()), reason="needs a GPU")
@pytest.mark.parametrize("solver", ["lp", "proxy"])
@pytest.mark.usefixtures("nccl_of_one")
def test_nccl_itself_takes_every_collective_on_a_gpu(solver, tmp_path):
    on_gpu = partial(trainer, accelerator="cuda", devices=1)
    runner, model = fit(on_gpu, solver)
    runner.save_checkpoint(path := tmp_path / "last.ckpt")
    assert torch.equal(fit(on_gpu, solver, path)[1](X), model(X))
