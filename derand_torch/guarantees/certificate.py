"""What is guaranteed about each deterministic model of a run, and what is not."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor

from derand_torch.errors import DerandError
from derand_torch.guarantees.drift import Advice, Drift, Lottery
from derand_torch.guarantees.intervals import Sample
from derand_torch.guarantees.occam import risk
from derand_torch.guarantees.selection import Price, is_drawn, price
from derand_torch.guarantees.verdicts import Assessment, Verdict, assess
from derand_torch.kernels.deterministic import Deterministic
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.solvers.ensemble import Ensemble
from derand_torch.solvers.rows import Rows, count_model

FORMAT = 1

_ASSUMPTIONS = (
    "The rows are independent draws from the population that the model will meet.",
    "Neither the model nor its settings were chosen by looking at these rows.",
    "The confidence covers all constraints of one strategy at once. It does not cover picking the strategy "
    "that looks best here, and the objective's interval is a separate statement.",
)
_OF_DRIFT = (
    "Drift bounds are exact for the rows that they were computed on, and estimates for the population."
)
_OF_HAMMER = (
    "Occam's hammer assumes that the validation rows did not steer training, and that the seed is blind."
)
_OF_WEIGHTS = "Some rows are a weighted sample. Their intervals use its effective size, and are approximate."


@dataclass(frozen=True)
class LeftOut:
    bound: str
    reason: str


@dataclass(frozen=True)
class Hammer(Assessment):
    """The assessment on the validation rows, at the level that pays for the draw."""

    rows: int
    price: Price


@dataclass(frozen=True)
class Entry(Assessment):
    """One strategy's part of a certificate."""

    drift: Drift | None = None
    hammer: Hammer | None = None
    left_out: list[LeftOut] = field(default_factory=list)


@dataclass(frozen=True)
class Certificate:
    """`left_out` here concerns every strategy; each entry lists what is left out for it alone."""

    confidence: float
    rows_name: str
    rows: int
    assumptions: list[str]
    strategies: dict[str, Entry]
    clusters: Advice | None
    left_out: list[LeftOut]

    def verdict(self, strategy: str) -> Verdict:
        """It fails if any constraint fails. It holds if all hold, as they do where there are none."""
        return self.strategies[strategy].verdict

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}


def certify(
    compiled: CompiledProblem,
    models: dict[str, Deterministic],
    rows: Rows,
    *,
    confidence: float = 0.95,
    rows_name: str = "test",
    ensemble: Ensemble | None = None,
    validation: Rows | None = None,
    tolerance: float = 0.01,
    tables: dict[str, Tensor] | None = None,
) -> Certificate:
    """Certify `models` on `rows`, which nothing may have been chosen on.

    Args:
        ensemble: What the models were made from. Drift bounds and Occam's hammer need it.
        validation: The rows on which seeds or weights were chosen, for Occam's hammer.
        tolerance: The drift for which to suggest a number of clusters.
        tables: The models' tables of counts on `rows`, where they have been counted already.
    """
    delta = risk(confidence)
    if not (isinstance(tolerance, int | float) and 0 < tolerance < 1):
        raise DerandError(f"The tolerance for drift must be above 0 and below 1, not {tolerance!r}.")
    if not len(rows):
        raise DerandError(f"There are no {rows_name} rows to certify on.")
    sample = Sample.of(compiled, rows.labels)
    lottery = None if ensemble is None else Lottery(ensemble, compiled, rows)
    entries = {}
    for name, model in models.items():
        table = tables[name] if tables and name in tables else count_model(model, compiled, rows)
        drift, no_drift = lottery.drift(model, table, delta) if lottery else (None, None)
        hammer, no_hammer = _hammer(model, compiled, ensemble, validation, confidence)
        reasons = {"upper bound on drift": no_drift, "Occam's hammer": no_hammer}
        left_out = [LeftOut(bound, reason) for bound, reason in reasons.items() if reason]
        assessment = assess(sample, table, confidence, delta)
        entries[name] = Entry(**vars(assessment), drift=drift, hammer=hammer, left_out=left_out)
    hammered = any(entry.hammer for entry in entries.values())
    used = [rows, validation] if hammered and validation else [rows]
    weighted = any(each.labels.weight is not None for each in used)
    further = {_OF_DRIFT: lottery, _OF_HAMMER: hammered, _OF_WEIGHTS: weighted}
    return Certificate(
        confidence=confidence,
        rows_name=rows_name,
        rows=len(rows),
        assumptions=[*_ASSUMPTIONS, *(text for text, applies in further.items() if applies)],
        strategies=entries,
        clusters=lottery.advice(tolerance, delta) if lottery else None,
        left_out=list(_left_out(sample, lottery)),
    )


def _hammer(
    model: Deterministic,
    compiled: CompiledProblem,
    ensemble: Ensemble | None,
    validation: Rows | None,
    confidence: float,
) -> tuple[Hammer | None, str | None]:
    if not is_drawn(model.origin):
        return None, None
    if ensemble is None or not validation:
        return None, "It needs the ensemble, and validation rows that did not steer training."
    paid = price(model.origin, ensemble.margins is not None, risk(confidence))
    if paid is None:
        return (
            None,
            "The seeds' ensemble was weighed on the validation rows, so the candidates depend on them.",
        )
    table = count_model(model, compiled, validation)
    assessment = assess(Sample.of(compiled, validation.labels), table, confidence, paid.level)
    return Hammer(**vars(assessment), rows=len(validation), price=paid), None


def _left_out(sample: Sample, lottery: Lottery | None) -> Iterator[LeftOut]:
    compiled = sample.compiled
    definitions = {rate.definition.name: rate.definition for rate in compiled.rates}
    for name, definition in definitions.items():
        if not (definition.binomial or definition.ratio or sample.bounded):
            reason = "Hoeffding's inequality needs targets and predictions between 0 and 1."
            yield LeftOut(f"upper end of {name}()", reason)
        if lottery and definition.ratio:
            yield LeftOut(f"drift bounds on {name}()", "Its denominator depends on the decisions.")
        elif lottery and not definition.binomial:
            yield LeftOut(f"drift bounds on {name}()", "The theorems need a loss that is 0 or 1.")
    if lottery is None:
        yield LeftOut("drift bounds", "They need the ensemble that the model was made from.")
    elif compiled.output.kind == "regression":
        yield LeftOut("lower bound on drift", "Theorem 1 is about classifiers.")
