"""A run's page for people: one HTML file that needs no network and no scripts."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from derand_torch.app.outcome import Outcome

# Every plot that some run draws, so that a clash with a user's file is found before training.
PLOTS = ("rates", "roc", "histogram", "classes", "orderliness", "training", "frontier")


def write_report(outcome: "Outcome", out: Path) -> None:
    """Write `report.html`, and its plots as images under `plots/`."""
    # Imported here, so that `derand compare` can draw on the same canvas without loading torch.
    from derand_torch.app.report.canvas import side_by_side
    from derand_torch.app.report.page import render
    from derand_torch.app.report.plots import draw_all

    plots = draw_all(outcome)
    (out / "plots").mkdir(exist_ok=True)
    for name, images in plots.items():
        (out / "plots" / f"{name}.png").write_bytes(side_by_side(images))
    (out / "report.html").write_text(render(outcome, plots), encoding="utf-8")
