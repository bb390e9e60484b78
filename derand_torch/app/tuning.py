"""The one figure that a job gives a tuning sweeper such as Optuna's, and the best job by it."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from derand_torch.app.outcome import Outcome

PENALTY = 10  # a violation of 0.001 costs as much as 0.01 of the objective


def figure_of(outcome: "Outcome") -> float:
    """The shipped model's objective on the validation rows, plus the penalty. Lower is better."""
    if "val" not in outcome.rows:
        return math.inf
    figures = outcome.figures(outcome.chosen, "val")
    objective = -figures.objective if outcome.compiled.problem.maximize else figures.objective
    figure = objective + (PENALTY * figures.violation if figures.violation > 0 else 0)
    return math.inf if math.isnan(figure) else figure


def leave_trial(folder: Path, number: int, figure: float, overrides: list[str]) -> None:
    """Launchers run jobs in other processes, so it comes back as a file."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{number}.trial").write_text(json.dumps([figure, number, overrides]), encoding="utf-8")


def best_trial(folder: Path) -> str | None:
    trials = [json.loads(file.read_bytes()) for file in folder.glob("*.trial")]
    if not trials or math.isinf(min(trials)[0]):
        return None
    figure, number, overrides = min(trials)
    own = [each.lstrip("+") for each in overrides if not all(each in others for _, _, others in trials)]
    return (
        f"Best of {len(trials)} trials: job {number}, {' '.join(own)}. Its objective on the validation rows "
        f"(negated if maximised) plus {PENALTY} times its violation is {figure:.4f}."
    )
