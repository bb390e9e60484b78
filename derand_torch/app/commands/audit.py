"""`derand audit`: a model's certificate on new rows, over time, and the subgroups that it treats badly."""

import argparse
import json
import math
from collections.abc import Iterator
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING

from derand_torch.app.cli import FLAGGED
from derand_torch.app.commands.reading import add_read_flags, read_options
from derand_torch.errors import DerandError
from derand_torch.progress import stage

if TYPE_CHECKING:
    from derand_torch.app.audit.audited import Audited
    from derand_torch.app.audit.periods import Periods
    from derand_torch.guarantees.statement import Statement
    from derand_torch.guarantees.subgroups import Search

_CERTIFICATE = "certificate.json"
_FINDINGS = "findings.csv"
_FILES = (_CERTIFICATE, "rates.csv", _FINDINGS)
_OF_PERIODS = ("periods.csv", "periods.png")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a saved model's folder, such as run/models/varbin")
    add("file", metavar="FILE", help="rows that the model was neither trained nor chosen on")
    add(
        "--out",
        metavar="DIR",
        help=f"a folder for {', '.join(_FILES)}; with --by also {' and '.join(_OF_PERIODS)}",
    )
    add(
        "--constraint",
        action="append",
        default=[],
        metavar="TEXT",
        help="test this limit in place of the trained ones, such as 'gap(tpr()) <= 0.1'; may be repeated",
    )
    add("--by", metavar="COLUMN", help="also audit the rows of each value of this column, such as a month")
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
    with stage("Loading libraries"):
        from derand_torch.app.audit.audited import Audited
        from derand_torch.saving.save_load import load

    out = Path(arguments.out).expanduser() if arguments.out else None
    if out:
        _check_folder(out, arguments)
    model = load(arguments.model)
    audited = Audited.read(model, arguments.file, read_options(arguments), arguments.constraint)
    periods = None if arguments.by is None else audited.periods(arguments.by, arguments.confidence)
    statement = audited.statement(arguments.confidence)
    found = _search(audited, arguments)
    if out:
        _write(out, statement, found, periods)
    print(statement, *(periods.lines() if periods else ()), "", *_search_lines(found, arguments), sep="\n")
    verdicts = {each.verdict for each in (statement, *(periods.statements.values() if periods else ()))}
    flagged = {
        "fails": "fails" in verdicts,
        "unproven": verdicts != {"holds"},
        "findings": found and found.findings,
    }
    return FLAGGED if any(flagged[reason] for reason in arguments.fail_on) else 0


@stage("Searching subgroups")
def _search(audited: "Audited", arguments: argparse.Namespace) -> "Search | None":
    from derand_torch.guarantees.subgroups import search

    if not audited.has_label.any():
        if arguments.by_label or "findings" in arguments.fail_on:
            raise DerandError(
                "--by-label and --fail-on findings search for errors, which takes labels. "
                "Add them, or leave those flags out."
            )
        return None
    return search(
        audited.columns(dict(arguments.prior)),
        audited.groups(),
        audited.metrics(arguments.by_label),
        units=audited.units(),
        tolerance=arguments.tolerance,
        confidence=arguments.confidence,
        min_rows=arguments.min_rows,
    )


def _check_folder(out: Path, arguments: argparse.Namespace) -> None:
    """An earlier audit's files are replaced, but no others."""
    from derand_torch.atomic import protect

    if out.exists() and not out.is_dir():
        raise DerandError(f"{out} is a file. Give --out the name of a folder.")
    if (out / _CERTIFICATE).exists() and not (out / _FINDINGS).exists():
        raise DerandError(f"{out} holds a certificate that no audit wrote. Choose another folder.")
    for name in (*_FILES, *_OF_PERIODS):
        protect(out / name, arguments.file)
    for name in _OF_PERIODS if arguments.by is not None and not _holds_periods(out) else ():
        if (out / name).exists():
            raise DerandError(f"{out} holds a {name} that no audit wrote. Choose another folder.")


def _holds_periods(out: Path) -> bool:
    """Whether the audit that `out` holds was made with --by."""
    return (out / _CERTIFICATE).is_file() and b'\n  "by": "' in (out / _CERTIFICATE).read_bytes()


@stage("Writing the audit's files")
def _write(out: Path, statement: "Statement", found: "Search | None", periods: "Periods | None") -> None:
    import pandas as pd

    from derand_torch.atomic import staged
    from derand_torch.guarantees.subgroups import Finding
    from derand_torch.tables.writing import write_table

    findings = map(asdict, found.findings if found else [])
    write_table([pd.DataFrame(findings, columns=[each.name for each in fields(Finding)])], out / _FINDINGS)
    rates = pd.DataFrame(map(asdict, statement.rates))
    write_table([rates[["name", "value", "low", "high", "rows"]]], out / "rates.csv")
    table, image = (out / name for name in _OF_PERIODS)
    if periods:
        from derand_torch.app.audit.periods_plot import plot

        write_table([periods.table()], table)
        with staged(image, overwrite=True) as scratch:
            scratch.write_bytes(plot(periods))
    elif _holds_periods(out):  # they would pass for this audit's
        table.unlink(missing_ok=True)
        image.unlink(missing_ok=True)
    document = statement.to_json() | {"by": periods and periods.column}
    with staged(out / _CERTIFICATE, overwrite=True) as scratch:
        scratch.write_text(json.dumps(document, indent=2, allow_nan=False), encoding="utf-8")


def _search_lines(found: "Search | None", arguments: argparse.Namespace) -> Iterator[str]:
    if found is None:
        yield "Subgroups: none is searched, as errors cannot be counted without labels."
        return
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
