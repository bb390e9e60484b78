from pathlib import Path

from derand_torch.app.outcome import Outcome


def write_report(outcome: Outcome, out: Path) -> None:
    """Write `report.html`, and its plots as images under `plots/`."""
