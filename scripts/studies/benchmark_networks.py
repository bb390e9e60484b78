"""One network on Adult, with one optimizer and as many steps: trained by us, by Cooper and by fairret."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cooper
import lightning as L
import numpy as np
import torch
from common import SECONDS, show, timed, trainer
from fairret import statistic
from fairret.loss import NormLoss
from sklearn.metrics import precision_recall_curve
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import derand_torch as dr
from derand_torch.datasets import named_source
from derand_torch.encoding.prepare import prepare

SEEDS = 5
EPOCHS = 10
BATCH = 512
LEARNING_RATE = 0.003
SLACK = 0.02
PRECISION = 0.85
DUAL_STEPS = (0.01, 0.03, 0.1)  # Cooper's
STRENGTHS = (0.03, 0.1, 0.3)  # fairret's

Columns = tuple[Tensor, Tensor, Tensor]  # x, y and group
Decide = Callable[[Tensor], Tensor]


class Scorer(L.LightningModule):
    def __init__(self, net: nn.Module, problem: dr.Problem) -> None:
        super().__init__()
        self.net = net
        self.problem = problem

    def training_step(self, batch: Columns, _: int) -> Tensor:
        x, y, group = batch
        return self.problem(self.net(x), y, group)

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters(), LEARNING_RATE)


class Setting:
    """A seed's rows and first weights."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        splits = prepare(named_source("adult"), seed=seed).splits
        self.train, self.test = (
            (part.x, part.labels.y, part.labels.attributes["group"])
            for part in (splits["train"], splits["test"])
        )

    def network(self) -> nn.Module:
        torch.manual_seed(self.seed)
        return nn.Sequential(nn.Linear(self.train[0].shape[1], 32), nn.ReLU(), nn.Linear(32, 1))

    def loader(self) -> DataLoader[Any]:
        def collate(rows: list[int]) -> list[Tensor]:
            chosen = torch.tensor(rows)
            return [column[chosen] for column in self.train]

        return DataLoader(range(len(self.train[0])), BATCH, shuffle=True, drop_last=True, collate_fn=collate)

    def batches(self) -> Iterator[Columns]:
        for _ in range(EPOCHS):
            yield from self.loader()


def gaps(accepted: Tensor, y: Tensor, group: Tensor, by_label: bool) -> Tensor:
    """Between the two groups: in the positive rate, or `by_label` in FPR and TPR."""
    parts = [y == 0, y == 1] if by_label else [y >= 0]
    rates = [[accepted[rows & (group == each)].mean() for each in (0, 1)] for rows in parts]
    return torch.stack([first - second for first, second in rates]).nan_to_num()


def cross_entropy(scores: Tensor, y: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(scores[:, 0], y.float())


def above(net: nn.Module, threshold: float = 0.0) -> Decide:
    return lambda x: net(x)[:, 0] > threshold


def ours(setting: Setting, problem: dr.Problem) -> Decide:
    post = dr.Derandomize(dr.Auto(seed=setting.seed))
    trainer(dr.Lagrangian(), post, max_epochs=EPOCHS).fit(
        Scorer(setting.network(), problem), setting.loader()
    )
    return post.models["auto"]


def penalised(setting: Setting, penalty: Callable[..., Any] = lambda *_: 0) -> nn.Module:
    net = setting.network()
    optimizer = torch.optim.Adam(net.parameters(), LEARNING_RATE)
    for x, y, group in setting.batches():
        optimizer.zero_grad()
        scores = net(x)
        (cross_entropy(scores, y) + penalty(scores, y, group)).backward()
        optimizer.step()
    return net


def with_fairret(setting: Setting, by_label: bool, strength: float) -> Decide:
    odds = statistic.StackedLinearFractionalStatistic(
        statistic.TruePositiveRate(), statistic.FalsePositiveRate()
    )
    loss = NormLoss(odds if by_label else statistic.PositiveRate())

    def penalty(scores: Tensor, y: Tensor, group: Tensor) -> Tensor:
        labels = [y[:, None].float()] if by_label else []
        return strength * loss(scores, F.one_hot(group, 2).float(), *labels)

    return above(penalised(setting, penalty))


def with_cooper(setting: Setting, by_label: bool, dual_step: float) -> Decide:
    net = setting.network()

    def excess(accepted: Tensor, y: Tensor, group: Tensor) -> Tensor:
        signed = gaps(accepted, y, group, by_label)
        return torch.cat([signed, -signed]) - SLACK

    class Fair(cooper.ConstrainedMinimizationProblem):
        def __init__(self) -> None:
            super().__init__()
            multiplier = cooper.multipliers.DenseMultiplier(num_constraints=4 if by_label else 2)
            self.limits = cooper.Constraint(cooper.ConstraintType.INEQUALITY, multiplier=multiplier)

        def compute_cmp_state(self, x: Tensor, y: Tensor, group: Tensor) -> cooper.CMPState:
            scores = net(x)
            state = cooper.ConstraintState(
                violation=excess(scores[:, 0].sigmoid(), y, group),
                strict_violation=excess((scores[:, 0] > 0).float(), y, group),
            )
            return cooper.CMPState(loss=cross_entropy(scores, y), observed_constraints={self.limits: state})

    problem = Fair()
    optimizer = cooper.optim.SimultaneousOptimizer(
        cmp=problem,
        primal_optimizers=torch.optim.Adam(net.parameters(), LEARNING_RATE),
        dual_optimizers=torch.optim.SGD(problem.dual_parameters(), dual_step, maximize=True),
    )
    for x, y, group in setting.batches():
        optimizer.roll(compute_cmp_state_kwargs={"x": x, "y": y, "group": group})
    return above(net)


def fairness(settings: list[Setting], preset: Callable[[float], Any], by_label: bool) -> None:
    def quality(decide: Decide, x: Tensor, y: Tensor, group: Tensor) -> tuple[float, float]:
        accepted = decide(x).float()
        return (accepted != y).float().mean().item(), gaps(accepted, y, group, by_label).abs().max().item()

    tools = {"derand_torch, auto": partial(ours, problem=dr.Problem(preset(SLACK)))}
    tools |= {f"Cooper, {s}": partial(with_cooper, by_label=by_label, dual_step=s) for s in DUAL_STEPS}
    tools |= {f"fairret, {s}": partial(with_fairret, by_label=by_label, strength=s) for s in STRENGTHS}
    tools["unconstrained"] = lambda setting: above(penalised(setting))
    lines = []
    for name, tool in tools.items():
        figures = []
        for setting in settings:
            seconds, decide = timed(partial(tool, setting))
            figures.append((seconds, quality(decide, *setting.train)[1], *quality(decide, *setting.test)))
        errors = np.std(figures, axis=0, ddof=1)[2:] / np.sqrt(len(settings))
        lines.append((name, *np.mean(figures, axis=0).tolist(), *errors.tolist()))
    header = ["tool", SECONDS, "train gap", "test error", "test gap", "s.e. of error", "s.e. of gap"]
    show(f"{preset.__name__}({SLACK})", header, lines)


def recall(settings: list[Setting]) -> None:
    def with_threshold(setting: Setting) -> Decide:
        x, y, _ = setting.train
        net = penalised(setting)
        precisions, _, thresholds = precision_recall_curve(y, net(x)[:, 0].detach())
        return above(net, thresholds[np.argmax(precisions >= PRECISION) - 1])

    problem = dr.Problem(dr.precision() >= PRECISION, objective="maximize recall()")
    tools = {"derand_torch, auto": partial(ours, problem=problem), "cross-entropy, threshold": with_threshold}
    found = defaultdict(list)
    for name, tool in tools.items():
        for setting in settings:
            decide = tool(setting)
            for x, y, _ in (setting.train, setting.test):
                accepted = decide(x).float()
                found[name] += [(accepted @ y.float() / total.sum()).item() for total in (accepted, y)]
    show(
        f"Recall under precision() >= {PRECISION}",
        ["tool", "train precision", "train recall", "test precision", "test recall"],
        [(name, *np.reshape(figures, (-1, 4)).mean(0).tolist()) for name, figures in found.items()],
    )


def run() -> None:
    settings = [Setting(seed) for seed in range(SEEDS)]
    fairness(settings, dr.equalized_odds, by_label=True)
    fairness(settings, dr.demographic_parity, by_label=False)
    recall(settings)
