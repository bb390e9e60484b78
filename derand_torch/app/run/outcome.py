"""Everything that a run has found, from which its files, its table and its report are made."""

from dataclasses import dataclass, field

import pandas as pd
from torch import Tensor

from derand_torch.app.run.setup import Setup
from derand_torch.guarantees.certificate import Certificate
from derand_torch.kernels.deterministic import Deterministic
from derand_torch.rates.compiled import Figures
from derand_torch.solvers.ensemble import Ensemble
from derand_torch.solvers.review import unmet

_OBJECTIVE_NAMES = {
    "error()": "error",
    "0.5 * fnr() + 0.5 * fpr()": "balanced error",
    "squared_error()": "squared error",
    "gmean()": "G-mean",
    "hmean()": "H-mean",
    "qmean()": "Q-mean",
    "worst_class()": "worst-class accuracy",
}


@dataclass(frozen=True)
class Outcome(Setup):
    ensemble: Ensemble
    meet_smoothed: set[str]  # of the stochastic and the chosen model, those within limits on smoothed rates
    models: dict[str, Deterministic]  # by strategy
    unconstrained: Deterministic
    decisions: dict[str, Tensor]  # the chosen and the unconstrained model's on the test rows, by one head
    tables: dict[tuple[str, str], Tensor]  # counts, by method and split
    results: pd.DataFrame  # as results.csv
    frontier: pd.DataFrame  # as frontier.csv; empty for a task without slack
    history: list[dict[str, float]]  # as Lagrangian.history; empty where nothing was trained
    certificate: Certificate
    searched: dict[str, float]  # the settings that won on the validation rows
    notes: list[str] = field(default_factory=list)  # the warnings of its training

    @property
    def chosen(self) -> str:
        """The strategy that stands for the run: the only one, or `auto`."""
        return list(self.models)[-1]

    @property
    def objective_name(self) -> str:
        text = str(self.compiled.problem.objective)
        return "mean TPR" if self.task.name == "roc_matching" else _OBJECTIVE_NAMES.get(text, text)

    @property
    def direction(self) -> str:
        return f"{'higher' if self.compiled.problem.maximize else 'lower'} is better"

    def figures(self, method: str, split: str) -> Figures:
        return self.compiled.figures(self.compiled.terms(self.tables[method, split]))

    def unmet(self, method: str, split: str = "train") -> list[str]:
        return unmet(self.compiled, self.figures(method, split))
