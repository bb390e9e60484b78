"""Fills the template. Jinja escapes every value, so users' names stay text."""

from base64 import b64encode
from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from derand_torch import __version__
from derand_torch.app import verdict
from derand_torch.app.outcome import Outcome
from derand_torch.app.report import summary
from derand_torch.app.report.rate_tables import rate_tables
from derand_torch.app.wording import figure, number, signed

_MOST_LINES = 1000  # of one table

_METHODS = {
    "unconstrained": "trained without constraints",
    "stochastic": "a random member",
    "threshold": "the members' vote or mean",
    "hashing": "the row's hash picks",
    "varbin": "bins, shifted by cluster",
    "best_iterate": "the best single snapshot",
    "draw": "one member, drawn once",
    "lsh": "near rows share a hash",
    "balanced": "clusters whose errors cancel",
}


@cache
def _environment() -> Environment:
    """It keeps the compiled templates for a sweep's later jobs."""
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "figure": figure,
        "number": number,
        "signed": signed,
        "proven_violation": verdict.proven_violation,
        "image": lambda png: f"data:image/png;base64,{b64encode(png).decode()}",
    }
    return environment


def render(outcome: Outcome, plots: dict[str, list[bytes]]) -> str:
    tone, headline = verdict.headline(outcome)
    chosen = {
        name: model.origin["chose"] for name, model in outcome.models.items() if "chose" in model.origin
    }
    template = _environment().get_template("report.html")
    return template.render(
        outcome=outcome,
        version=__version__,
        most=_MOST_LINES,
        words=verdict.words_of(outcome),
        tone=tone,
        headline=headline,
        cost=verdict.cost(outcome),
        decisions=summary.decisions(outcome),
        use_of_groups=summary.use_of_groups(outcome),
        next_step=summary.next_step(outcome),
        standings=verdict.standings(outcome),
        rate_tables=rate_tables(outcome),
        about=_METHODS | chosen,
        results=[rows.to_dict("records") for _, rows in outcome.results.groupby("method", sort=False)],
        frontier=[list(rows.itertuples()) for _, rows in outcome.frontier.groupby("slack")],
        plots=plots,
    )
