"""What a small CNN's shipped model costs to decide, against the bare network."""

from copy import deepcopy
from functools import partial

import torch
from common import in_turn
from torch import Tensor, nn

import derand_torch as dr

MEMBERS = 3
BATCHES = (1, 64, 512)


def cnn() -> nn.Sequential:
    convolutions = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()
    return nn.Sequential(*convolutions, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 1)).eval()


def with_new_head(network: nn.Sequential) -> nn.Sequential:
    other = deepcopy(network).requires_grad_(False)
    other[-1] = nn.Linear(32, 1)
    return other


def centred(network: nn.Sequential, x: Tensor) -> nn.Sequential:
    """Members that each accept half of the rows disagree on most, which is the costly case."""
    network[-1].bias -= network(x).median()
    return network


@torch.no_grad()
def run() -> None:
    torch.manual_seed(0)
    x = torch.randn(max(BATCHES), 3, 32, 32)
    bare = cnn()
    ensembles = {
        "one member": [cnn()],
        f"{MEMBERS} on one body": [with_new_head(bare) for _ in range(MEMBERS)],
        f"{MEMBERS} apart": [cnn() for _ in range(MEMBERS)],
    }
    models = {"bare": bare}
    for name, members in ensembles.items():
        members = [centred(member, x) for member in members]
        weights = [1 / len(members)] * len(members)
        post = dr.Derandomize(dr.VarBin(), dr.Hashing(), dtype=torch.float32)
        models |= {f"{name}, {strategy}": model for strategy, model in post.fit(members, weights, x).items()}
    models["one member, float64"] = dr.Derandomize().fit(ensembles["one member"], [1], x)["varbin"]

    def decide(model: nn.Module, rows: int) -> None:
        for batch in x[: 64 * rows].split(rows):
            model(batch)

    for rows in BATCHES:
        contenders = {name: partial(decide, model, rows) for name, model in models.items()}
        in_turn(f"{len(x[: 64 * rows])} images in batches of {rows}", contenders, turns=11)
