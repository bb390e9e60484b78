"""`derand audit`: a model's certificate on new labelled rows, and the subgroups that it treats badly."""

import argparse
import json
import math
from collections.abc import Iterator
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING

from derand_torch.app.commands.reading import add_read_flags, read_options
from derand_torch.errors import DerandError

if TYPE_CHECKING:
    from derand_torch.guarantees.certificate import Certificate
    from derand_torch.guarantees.subgroups import Search
    from derand_torch.guarantees.verdicts import Interval

FLAGGED = 3  # the exit status under --fail-on; 1 and 2 are mistakes in the files and in the flags
_FILES = ("certificate.json", "rates.csv", "findings.csv")
_MOST_RATES = 24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a saved model's folder, such as run/models/varbin")
    add("file", metavar="FILE", help="labelled rows that the model was neither trained nor chosen on")
    add("--out", metavar="DIR", help=f"a folder for {', '.join(_FILES)}")
    add("--confidence", type=float, default=0.95, help="of the intervals and of the findings (0.95)")
    add("--tolerance", type=float, default=0.05, help="the difference in error rates that is accepted (0.05)")
    add("--by-label", action="store_true", help="also test the error rate within each true label")
    add("--min-rows", type=int, default=30, help="the smallest subgroup that is tested (30)")
    add("--top", type=int, default=10, help="how many findings to print (10)")
    add(
        "--prior",
        type=_prior,
        action="append",
        default=[],
        metavar="COLUMN=WEIGHT",
        help="give a column's subgroups more or less of the search's power; the others weigh 1",
    )
    add(
        "--fail-on",
        action="append",
        default=[],
        choices=["fails", "unproven", "findings"],
        help=f"exit with {FLAGGED} if a constraint fails, if one is not shown to hold, or if a subgroup is "
        "found; may be repeated",
    )
    add_read_flags(parser)


def _prior(text: str) -> tuple[str, float]:
    column, _, number = text.rpartition("=")
    try:
        weight = float(number)
    except ValueError:
        weight = math.nan
    if not (column and 0 < weight < math.inf):
        raise argparse.ArgumentTypeError(f"write a column and a weight above 0, as in age=5, not {text!r}")
    return column, weight


def run(arguments: argparse.Namespace) -> int:
    from derand_torch.app.auditing import Audited
    from derand_torch.guarantees.subgroups import search
    from derand_torch.saving.save_load import load

    if arguments.out:
        _check_folder(Path(arguments.out).expanduser(), arguments.file)
    audited = Audited.read(load(arguments.model), arguments.file, read_options(arguments))
    certificate = audited.certificate(arguments.confidence)
    found = search(
        audited.columns(dict(arguments.prior)),
        audited.groups(),
        audited.metrics(arguments.by_label),
        tolerance=arguments.tolerance,
        confidence=arguments.confidence,
        min_rows=arguments.min_rows,
    )
    if arguments.out:
        _write(Path(arguments.out).expanduser(), certificate, found)
    print(*_certificate_lines(certificate), "", *_search_lines(found, arguments), sep="\n")
    (entry,) = certificate.strategies.values()
    flagged = {
        "fails": entry.verdict == "fails",
        "unproven": entry.verdict != "holds",
        "findings": found.findings,
    }
    return FLAGGED if any(flagged[reason] for reason in arguments.fail_on) else 0


def _check_folder(out: Path, file: str) -> None:
    """An earlier audit's files are replaced, but not a training run's certificate."""
    from derand_torch.atomic import protect

    if out.exists() and not out.is_dir():
        raise DerandError(f"{out} is a file. Give --out the name of a folder.")
    if (out / _FILES[0]).exists() and not (out / _FILES[2]).exists():
        raise DerandError(f"{out} holds a certificate that no audit wrote. Choose another folder.")
    for name in _FILES:
        protect(out / name, file)


def _write(out: Path, certificate: "Certificate", found: "Search") -> None:
    import pandas as pd

    from derand_torch.atomic import staged
    from derand_torch.guarantees.subgroups import Finding
    from derand_torch.tables.writing import write_table

    (entry,) = certificate.strategies.values()
    findings = pd.DataFrame(map(asdict, found.findings), columns=[each.name for each in fields(Finding)])
    write_table([findings], out / "findings.csv")
    write_table(
        [pd.DataFrame(map(asdict, entry.rates))[["name", "value", "low", "high", "rows"]]], out / "rates.csv"
    )
    with staged(out / "certificate.json", overwrite=True) as scratch:
        scratch.write_text(json.dumps(certificate.to_json(), indent=2, allow_nan=False), encoding="utf-8")


def _certificate_lines(certificate: "Certificate") -> Iterator[str]:
    ((name, entry),) = certificate.strategies.items()
    yield f"{name} on {certificate.rows:,} rows, at {100 * certificate.confidence:g}% confidence"
    yield f"  {entry.objective.name} {_range(entry.objective)}"
    yield f"\nConstraints: {entry.verdict if entry.constraints else 'none'}"
    for check in entry.constraints:
        needed = f" A verdict would take roughly {check.rows_needed:,} rows." if check.rows_needed else ""
        yield f"  {check.name}: {check.verdict}. It {_range(check)}.{needed}"
    rates = [rate for rate in entry.rates if rate.name != entry.objective.name]
    if rates:
        yield "\nRates"
    yield from (f"  {rate.name} {_range(rate)} on {rate.rows:,} rows" for rate in rates[:_MOST_RATES])
    if rates[_MOST_RATES:]:
        yield f"  and {len(rates) - _MOST_RATES:,} more, which --out writes to rates.csv"


def _range(interval: "Interval") -> str:
    if interval.value is None:
        return "cannot be measured"
    low, high = ("unbounded" if end is None else f"{end:.4f}" for end in (interval.low, interval.high))
    return f"is {interval.value:.4f} ({low} to {high})"


def _search_lines(found: "Search", arguments: argparse.Namespace) -> Iterator[str]:
    if not found.tests:
        yield f"Subgroups: none has the {arguments.min_rows:,} rows that a test needs (--min-rows)."
        return
    yield (
        f"Subgroups: {found.tests:,} tests on {found.subgroups:,} subgroups show {len(found.findings):,} "
        f"difference(s) from the other rows of more than {arguments.tolerance:g}."
    )
    if not found.findings:
        yield "  A small subgroup may still differ: this says only that these rows do not show it."
        return
    yield f"  On average at most {100 * (1 - arguments.confidence):g}% of findings are false. Worst first:"
    shown = found.findings[: max(0, arguments.top)]
    for each in shown:
        value, rest = (f"{v:.1%}" if "rate" in each.metric else f"{v:.4f}" for v in (each.value, each.rest))
        yield (
            f"  Where {each.subgroup}, the {each.metric} is {value} (of {each.rows:,} rows), "
            f"against {rest} elsewhere."
        )
    if len(found.findings) > len(shown):
        yield f"  and {len(found.findings) - len(shown):,} more, which --out writes to findings.csv"
