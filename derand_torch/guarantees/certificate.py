"""What is guaranteed about each deterministic model of a run, and what is not."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

from derand_torch.errors import DerandError
from derand_torch.guarantees.caveats import Caveat, Training, caveats_of
from derand_torch.guarantees.drift import Advice, Drift, EnsembleOnRows
from derand_torch.guarantees.estimates import with_estimates
from derand_torch.guarantees.measured import Measured, is_loss
from derand_torch.guarantees.occam import Price, is_drawn, price, risk
from derand_torch.guarantees.verdicts import Assessment, Verdict, assess
from derand_torch.kernels.deterministic import Deterministic
from derand_torch.progress import counted
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.solvers.ensemble import Ensemble
from derand_torch.solvers.rows import Rows
from derand_torch.strategies.base import FitData

FORMAT = 1

_ASSUMPTIONS = (
    "The rows are independent draws from the population that the model will meet. Where rows share a key, "
    "it is the keys that are.",
    "Neither the model nor its settings were chosen by looking at these rows.",
    "The confidence covers one strategy's verdict, and its constraints' intervals all at once. Each proven "
    "limit, and each other interval, is a separate statement. It does not cover picking the strategy that "
    "looks best here.",
)
_OF_DRIFT = (
    "Drift bounds are over the draw of the seed. They are exact for the rows that they were computed on, and "
    "estimates for the population."
)
_OF_HAMMER = (
    "Occam's hammer assumes that the validation rows did not steer training, and that the seed is blind."
)
_OF_WEIGHTS = (
    "No row or key in the population weighs much more than the heaviest here. With weights or repeated keys, "
    "the bounds on shares of rows are approximations that simulation has checked."
)
_OF_RANGE = (
    "In the population too, every target and prediction lies within the range of the training targets."
)


@dataclass(frozen=True)
class Data:
    """Where the rows come from. `digest` changes if they do."""

    name: str | None = None
    digest: str | None = None


@dataclass(frozen=True)
class LeftOut:
    bound: str
    reason: str


_NO_ENSEMBLE = LeftOut("drift bounds", "They need the ensemble that the model was made from.")
_NO_GROUPS = LeftOut("drift bounds", "They need the true groups.")


@dataclass(frozen=True)
class Hammer(Assessment):
    """The assessment on the validation rows, at the level that pays for the draw."""

    rows: int
    price: Price


@dataclass(frozen=True)
class Entry(Assessment):
    """One strategy's part of a certificate."""

    checksum: str | None = None  # as in the saved model's model.json
    drift: Drift | None = None
    hammer: Hammer | None = None
    left_out: list[LeftOut] = field(default_factory=list)


@dataclass(frozen=True)
class Certificate:
    """`caveats` say what the verdicts do not cover, and `left_out` which bounds no strategy has."""

    confidence: float
    rows_name: str
    rows: int
    assumptions: list[str]
    strategies: dict[str, Entry]
    clusters: Advice | None
    left_out: list[LeftOut]
    caveats: list[Caveat]
    data: Data = Data()
    date: str = field(default_factory=lambda: datetime.now(UTC).date().isoformat())

    def naming(self, checksums: Mapping[str, str | None]) -> "Certificate":
        """With the checksum of each strategy's saved model."""
        entries = {name: replace(entry, checksum=checksums[name]) for name, entry in self.strategies.items()}
        return replace(self, strategies=entries)

    def verdict(self, strategy: str) -> Verdict:
        """It fails if any constraint fails. It holds if all are proven, and no caveat makes that partial."""
        return self.strategies[strategy].verdict

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}


def certify(
    measured: Mapping[str, Measured], confidence: float, rows_name: str, training: Training
) -> Certificate:
    """The one way to a certificate: of models that are known by their decisions on the same rows."""
    level = risk(confidence)
    first = next(iter(measured.values()))
    caveats = caveats_of(first, training)
    entries = {
        name: Entry(**vars(with_estimates(assess(each, confidence, level), each, level)))
        for name, each in measured.items()
    }
    for name, entry in entries.items() if any(caveat.is_partial for caveat in caveats) else ():
        if entry.constraints and entry.verdict == "holds":
            entries[name] = replace(entry, verdict="not enough data")

    special = [caveat.text for caveat in caveats if caveat.about in ("training rows", "probabilities")]
    return Certificate(
        confidence=confidence,
        rows_name=rows_name,
        rows=first.rows,
        assumptions=[*special, *_assumptions(first)],
        strategies=entries,
        clusters=None,
        left_out=[*_unmeasured(first), _NO_ENSEMBLE],
        caveats=caveats,
    )


def certify_with_drift(
    compiled: CompiledProblem,
    models: dict[str, Deterministic],
    rows: Rows,
    *,
    confidence: float = 0.95,
    rows_name: str = "test",
    ensemble: Ensemble | None = None,
    validation: Rows | None = None,
    data: FitData | None = None,
    training: Training | None = None,
    tolerance: float = 0.01,
) -> Certificate:
    """Certify `models` on `rows`, and add the bounds that only the fit which made them can give.

    Args:
        ensemble: What the models were made from. Drift bounds and Occam's hammer need it.
        validation: The rows on which seeds or weights were chosen, for Occam's hammer.
        data: What the strategies saw, for the usable bound on a strict model's drift.
        tolerance: The drift for which to suggest a number of clusters.
    """
    delta = risk(confidence)
    if not (isinstance(tolerance, int | float) and 0 < tolerance < 1):
        raise DerandError(f"The tolerance for drift must be above 0 and below 1, not {tolerance!r}.")
    if not len(rows):
        raise DerandError(f"There are no {rows_name} rows to certify on.")
    measured = {
        name: Measured(compiled, rows.decisions(model), rows.labels) for name, model in models.items()
    }
    certificate = certify(measured, confidence, rows_name, training or Training())

    if compiled.estimated.any():
        others = [each for each in certificate.left_out if each != _NO_ENSEMBLE]
        return replace(certificate, left_out=[*others, _NO_GROUPS])

    stochastic = None if ensemble is None else EnsembleOnRows(ensemble, compiled, rows)
    entries = {}
    for name, model in counted("Certifying", models.items()):
        drift, no_drift = (
            stochastic.drift(model, measured[name].table, delta, data) if stochastic else (None, {})
        )
        hammer, no_hammer = _hammer(model, compiled, ensemble, validation, confidence)
        reasons = {**no_drift, "Occam's hammer": no_hammer}
        left_out = [LeftOut(bound, reason) for bound, reason in reasons.items() if reason]
        entries[name] = replace(certificate.strategies[name], drift=drift, hammer=hammer, left_out=left_out)
    if stochastic is None:
        return replace(certificate, strategies=entries)

    of_hammer = [_OF_HAMMER] if any(entry.hammer for entry in entries.values()) else []
    unmeasured = [each for each in certificate.left_out if each != _NO_ENSEMBLE]
    return replace(
        certificate,
        assumptions=[*certificate.assumptions, _OF_DRIFT, *of_hammer],
        strategies=entries,
        clusters=stochastic.advice(tolerance, delta),
        left_out=[*unmeasured, *_beyond_the_theorems(compiled)],
    )


def _assumptions(measured: Measured) -> list[str]:
    has_loss = any(map(is_loss, measured.compiled.rates))
    further = {
        _OF_WEIGHTS: measured.is_weighted or measured.has_repeats,
        _OF_RANGE: has_loss and measured.bounded and measured.compiled.output.kind == "regression",
    }
    return [*_ASSUMPTIONS, *(text for text, applies in further.items() if applies)]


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
    measured = Measured(compiled, validation.decisions(model), validation.labels)
    assessment = assess(measured, confidence, paid.level)
    return Hammer(**vars(assessment), rows=len(validation), price=paid), None


def _unmeasured(measured: Measured) -> Iterator[LeftOut]:
    if not measured.labelled_rows:
        yield LeftOut("figures that compare decisions with labels", "These rows have no labels.")
    elif not measured.bounded:
        reason = "It needs every target and prediction to lie within the range of training, scaled to 0 to 1."
        losses = {rate.definition.name for rate in measured.compiled.rates if is_loss(rate)}
        yield from (LeftOut(f"upper end of {name}()", reason) for name in sorted(losses))


def _beyond_the_theorems(compiled: CompiledProblem) -> Iterator[LeftOut]:
    for name, definition in {rate.definition.name: rate.definition for rate in compiled.rates}.items():
        if definition.ratio:
            yield LeftOut(f"theorem on the drift of {name}()", "Its denominator depends on the decisions.")
        elif not definition.binomial:
            yield LeftOut(f"theorem on the drift of {name}()", "The theorems need a loss that is 0 or 1.")
    if compiled.output.kind == "regression":
        yield LeftOut("lower bound on drift", "Theorem 1 is about classifiers.")
