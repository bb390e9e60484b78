"""The worst-group objective beside group DRO, on a made-up task with a spurious feature.

A background agrees with the label in 95% of the rows, and shows more clearly than the label does. The four
groups are the labels on each background. No model can have a worst-group error below 0.159.
"""

import argparse
import logging
import warnings

import lightning as L
import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import derand_torch as dr

NOISE_FEATURES = 8
BATCH = 256
STEPS = 400
DRO_STEP_SIZES = (0.01, 0.1)


def task(rows: int, seed: int, agreement: float = 0.95) -> tuple[Tensor, Tensor, Tensor]:
    random = torch.Generator().manual_seed(seed)
    y = torch.randint(2, (rows,), generator=random)
    background = torch.where(torch.rand(rows, generator=random) < agreement, y, 1 - y)
    x = torch.randn(rows, 2 + NOISE_FEATURES, generator=random)
    x[:, 0] += 2 * y - 1
    x[:, 1] += 2 * (2 * background - 1)
    return x, y, 2 * y + background


def worst_error(accepted: Tensor, y: Tensor, group: Tensor) -> float:
    return max((accepted.ravel() != y)[group == each].double().mean().item() for each in range(4))


def network(hidden: int, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    width = 2 + NOISE_FEATURES
    return (
        nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, 1))
        if hidden
        else nn.Linear(width, 1)
    )


def optimizer_of(net: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(net.parameters(), 0.01, weight_decay=1e-3)


def group_dro(net: nn.Module, x: Tensor, y: Tensor, group: Tensor, step_size: float) -> nn.Module:
    """The online method of Sagawa et al. (2020), on batches that hold the groups equally."""
    optimizer = optimizer_of(net)
    members = [(group == each).nonzero()[:, 0] for each in range(4)]
    log_weights = torch.zeros(4)
    for _ in range(STEPS):
        rows = torch.stack([own[torch.randint(len(own), (BATCH // 4,))] for own in members])
        scores = net(x[rows])[..., 0]
        losses = nn.functional.binary_cross_entropy_with_logits(
            scores, y[rows].float(), reduction="none"
        ).mean(1)
        log_weights += step_size * losses.detach()
        optimizer.zero_grad()
        (log_weights.softmax(0) @ losses).backward()
        optimizer.step()
    return net


class Module(L.LightningModule):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net
        self.problem = dr.Problem(objective="minimize worst(error())")

    def training_step(self, batch, _):
        x, y, group = batch
        return self.problem(self.net(x), y, group)

    def configure_optimizers(self):
        return optimizer_of(self)


def ours(net: nn.Module, x: Tensor, y: Tensor, group: Tensor) -> nn.Module:
    """On batches that hold the groups equally too."""
    post = dr.Derandomize(dr.Auto())
    trainer = L.Trainer(
        max_steps=STEPS,
        callbacks=[dr.Lagrangian(), post],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        accelerator="cpu",
    )
    sampler = WeightedRandomSampler(1 / group.bincount()[group], len(group))
    trainer.fit(Module(net), DataLoader(TensorDataset(x, y, group), BATCH, sampler=sampler))
    return post.models["auto"]


def compare(rows: int, seed: int) -> dict[str, float]:
    """Group DRO gets its better step size on the test rows."""
    train = task(rows, seed)
    x, y, group = task(40_000, 1000 + seed, agreement=0.5)
    errors = {}
    for name, hidden in (("linear", 0), ("MLP", 32)):
        rivals = (group_dro(network(hidden, seed), *train, size) for size in DRO_STEP_SIZES)
        errors[f"{name}, group DRO"] = min(worst_error(rival(x) > 0, y, group) for rival in rivals)
        errors[f"{name}, ours"] = worst_error(ours(network(hidden, seed), *train)(x), y, group)
    for name, objective in (("trees, least error", None), ("trees, ours", "minimize worst(error())")):
        model = dr.Classifier(objective=objective).fit(*(each.numpy() for each in train))
        errors[name] = worst_error(torch.from_numpy(model.predict(x.numpy())), y, group)
    return errors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=6000)
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    table = pd.DataFrame(compare(arguments.rows, seed) for seed in range(arguments.seeds))
    print(table.T.assign(mean=table.mean()).round(3).to_string())
