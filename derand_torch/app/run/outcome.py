"""Everything that a run has found, from which its files, its table and its report are made."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd
from torch import Tensor

from derand_torch.app.run.setup import Setup
from derand_torch.app.run.training import Fitted
from derand_torch.fitting.evaluation.results import frontier, measure
from derand_torch.guarantees.certificate import Certificate, Data
from derand_torch.guarantees.provenance import training_marks
from derand_torch.kernels.deterministic import Deterministic
from derand_torch.progress import stage
from derand_torch.rates.compiled import Figures
from derand_torch.saving.folder import DESCRIPTION
from derand_torch.solvers.ensemble import Ensemble
from derand_torch.solvers.review import unmet

_OBJECTIVE_NAMES = {
    "error()": "error",
    "squared_error()": "squared error",
    "gmean()": "G-mean",
    "hmean()": "H-mean",
    "qmean()": "Q-mean",
    "worst_class()": "worst-class accuracy",
}


@dataclass(frozen=True)
class Outcome(Setup):
    name: str
    ensemble: Ensemble
    unconstrained: Deterministic
    models: dict[str, Deterministic]  # by strategy
    tables: dict[tuple[str, str], Tensor]  # counts, by method and split
    results: pd.DataFrame  # as results.csv
    frontier: pd.DataFrame  # as frontier.csv; empty for a task without slack
    history: list[dict[str, float]]  # as Lagrangian.history; empty where nothing was trained
    certificate: Certificate
    notes: list[str]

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

    def saved_in(self, folder: Path) -> "Outcome":
        """With a certificate that names the models which `folder` holds, each under its strategy's name."""
        saved = {name: json.loads((folder / name / DESCRIPTION).read_bytes()) for name in self.models}
        checksums = {name: description["checksum"] for name, description in saved.items()}
        return replace(self, certificate=self.certificate.naming(checksums))

    def figures(self, method: str, split: str) -> Figures:
        return self.compiled.figures(self.compiled.terms(self.tables[method, split]))

    def unmet(self, method: str, split: str = "train") -> list[str]:
        return unmet(self.compiled, self.figures(method, split))


@stage("Measuring the models")
def outcome_of(setup: Setup, name: str, fitted: Fitted, notes: list[str]) -> Outcome:
    setup = fitted.setup
    # Scores that the members share are computed once for all the models.
    rows = {split: own.scored(fitted.ensemble.members) for split, own in setup.rows.items()}
    evidence = measure(
        setup.compiled,
        rows,
        fitted.ensemble,
        fitted.unconstrained,
        fitted.models,
        data=fitted.data,
        own_figures=setup.task.own_figures,
        validation_is_fresh=not fitted.searched,
    )
    data = Data(setup.dataset.name, setup.dataset.digest)
    evidence = replace(evidence, certificate=replace(evidence.certificate, data=data))
    marks = training_marks({split: rows.x for split, rows in setup.dataset.splits.items()})
    for model in fitted.models.values():
        model.origin = {**model.origin, **marks}
    by_slack = {slack: setup.at_slack(slack).compiled for slack in setup.task.frontier_slacks()}
    assert fitted.ensemble.pool is not None
    return Outcome(
        **vars(setup),
        **vars(evidence),
        name=name,
        ensemble=fitted.ensemble,
        unconstrained=fitted.unconstrained,
        models=fitted.models,
        frontier=frontier(by_slack, rows, fitted.ensemble.pool),
        history=fitted.history,
        notes=notes,
    )
