"""Ready-made Lightning modules for tables of numbers.

Batches are `(x, y, group)` or `(x, y, group, key)`. `group` may be a dict of columns, and "sample_weight".
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn

from derand_torch.arguments import checked
from derand_torch.rates.problem import Problem, has_heads
from derand_torch.training.sparse_rows import product

_RIDGE = 1e-2  # of the mean variance: rare features are not blown up to full size


class WhitenedLinear(nn.Module):
    """A linear layer that is trained in whitened coordinates, where one learning rate suits any data.

    With `shared`, all outputs have the same weights and differ only in their bias.
    """

    mean: Tensor
    whitening: Tensor

    def __init__(self, x: Tensor, outputs: int, shared: bool = False) -> None:
        super().__init__()
        x = x[:: max(1, len(x) // 20_000)]
        mean = x.mean(0)
        variances, axes = torch.linalg.eigh(((x - mean).T @ (x - mean) / len(x)).cpu().double())
        scale = (variances.clamp(min=0) + _RIDGE * variances.mean() + 1e-12).rsqrt()
        self.register_buffer("mean", mean)
        self.register_buffer("whitening", (axes * scale @ axes.T).float().to(x.device))
        self.coefficients = nn.Parameter(torch.zeros(1 if shared else outputs, x.shape[1]))
        self.intercept = nn.Parameter(torch.zeros(outputs))

    @property
    def weight(self) -> Tensor:
        return self.coefficients @ self.whitening

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        return product(x, weight) + (self.intercept - weight @ self.mean)

    @torch.no_grad()
    def folded(self) -> nn.Linear:
        """The same function as a plain layer. Snapshots are taken of this."""
        weight = self.weight
        layer = nn.Linear(len(self.mean), len(self.intercept), device="meta")  # so it draws no random numbers
        layer.weight = nn.Parameter(weight.expand(len(self.intercept), -1).clone())
        layer.bias = nn.Parameter(self.intercept - weight @ self.mean)
        return layer


class Scorer(L.LightningModule):
    """Trained by Adam, with a penalty of `l2`/2 · |weights|² on the mean loss.

    With `agile`, Adam has a short memory, because the loss changes whenever the multipliers move, and its
    learning rate decays to a tenth. Without it, Adam is as PyTorch sets it up.
    """

    def __init__(self, network: nn.Module, problem: Problem, lr: float, l2: float, agile: bool) -> None:
        super().__init__()
        self.network = network
        self.problem = problem
        self.lr = checked("lr", lr)
        self.l2 = checked("l2", l2)
        self.agile = agile
        self._layers = [part for part in network.modules() if isinstance(part, nn.Linear | WhitenedLinear)]

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)

    def training_step(self, batch: Sequence[Any], batch_idx: int) -> Tensor:
        x, y, group, *key = batch
        loss = self.problem(self(x), y, group, key=key[0] if key else None)
        return sum((self.l2 / 2 * layer.weight.square().sum() for layer in self._layers), loss)

    def configure_optimizers(self) -> Any:
        if not self.agile:
            return torch.optim.Adam(self.parameters(), self.lr)
        optimizer = torch.optim.Adam(self.parameters(), self.lr, betas=(0.6, 0.9))
        steps = self.trainer.estimated_stepping_batches
        steps = steps if steps > 0 else math.inf
        cosine = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: 0.55 + 0.45 * math.cos(math.pi * min(1, step / steps))
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cosine, "interval": "step"}}


class Linear(Scorer):
    """A linear model. `x` holds the training rows, which set the whitening and the default `l2`."""

    def __init__(
        self,
        problem: Problem,
        x: Tensor,
        outputs: int = 1,
        *,
        lr: float = 0.15,
        l2: float | None = None,
        agile: bool = True,
    ) -> None:
        network = WhitenedLinear(x, outputs, shared=has_heads(problem))
        super().__init__(network, problem, lr, 1 / len(x) if l2 is None else l2, agile)


class MLP(Scorer):
    """A network of ReLU layers. `x` holds the training rows, which set its width and the default `l2`."""

    def __init__(
        self,
        problem: Problem,
        x: Tensor,
        outputs: int = 1,
        *,
        hidden: Sequence[int] = (64,),
        lr: float = 0.01,
        l2: float | None = None,
        agile: bool = True,
    ) -> None:
        widths = [x.shape[1], *hidden]
        layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
        network = nn.Sequential(*layers, nn.Linear(widths[-1], outputs))
        super().__init__(network, problem, lr, 10 / len(x) if l2 is None else l2, agile)
