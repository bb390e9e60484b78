"""Fills the template. Jinja escapes every value, so users' names stay text."""

import math
from base64 import b64encode
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from derand_torch import __version__
from derand_torch.app.outcome import Outcome
from derand_torch.app.report.task_plots import kinds_of
from derand_torch.app.report.verdict import verdict_of

_MOST_LINES = 1000  # of one table

_METHODS = {
    "unconstrained": "for accuracy alone",
    "stochastic": "a random member",
    "threshold": "the members' vote or mean",
    "hashing": "the row's hash picks",
    "varbin": "bins, shifted by cluster",
    "best_iterate": "the best single snapshot",
    "draw": "one member, drawn once",
    "lsh": "near rows share a hash",
    "balanced": "clusters whose errors cancel",
}


def render(outcome: Outcome, plots: dict[str, bytes]) -> str:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": number, "signed": signed}
    entry = outcome.certificate.strategies[outcome.chosen]
    others = (outcome.figures(method, "test").rates.tolist() for method in ("unconstrained", "stochastic"))
    rates = list(zip(entry.rates, *others, strict=True))
    return environment.get_template("report.html").render(
        outcome=outcome,
        version=__version__,
        most=_MOST_LINES,
        verdict=verdict_of(outcome),
        entry=entry,
        constrained=bool(outcome.compiled.problem.constraints),
        about=_METHODS
        | {name: m.origin["chose"] for name, m in outcome.models.items() if "chose" in m.origin},
        results=[list(rows.itertuples()) for _, rows in outcome.results.groupby("method", sort=False)],
        frontier=[list(rows.itertuples()) for _, rows in outcome.frontier.groupby("slack")],
        rates=[rates[index] for kind in kinds_of(outcome) for index in kind],
        images={name: f"data:image/png;base64,{b64encode(png).decode()}" for name, png in plots.items()},
    )


def number(value: float | None, form: str = ".4f") -> str:
    """
    >>> number(0.12345), number(12000, ","), number(None), number(math.nan)
    ('0.1235', '12,000', '–', '–')
    """
    return "–" if value is None or not math.isfinite(value) else format(value, form)


def signed(violation: float) -> str:
    """A plus marks an exceeded constraint, by however little.

    >>> signed(1e-6), signed(-1e-6), signed(-0.02)
    ('+0.0000', '0.0000', '-0.0200')
    """
    return number(violation, "+.4f" if violation > 0 else "z.4f")
