"""`derand audit`: certifies a model or logged decisions, and searches for subgroups that fare badly."""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from derand_torch.app.cli import FLAGGED
from derand_torch.app.commands.reading import add_keep_flag, add_read_flags, kept_columns, read_options
from derand_torch.errors import DerandError
from derand_torch.progress import stage

if TYPE_CHECKING:
    import pandas as pd

    from derand_torch.app.audit.audited import Audited
    from derand_torch.app.audit.results import Results
    from derand_torch.guarantees.subgroups import Search

_OF_A_LOG = ("target", "count", "weight", "positive", "accepted")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        nargs="?",
        help="a saved model's folder, such as run/models/varbin; leave it out with --decisions",
    )
    add("file", metavar="FILE", help="rows that the model was neither trained nor chosen on")
    add("--out", metavar="DIR", help="a folder for certificate.json, and the audit's tables and plots")
    add(
        "--constraint",
        action="append",
        default=[],
        metavar="TEXT",
        help="test this limit in place of the trained ones, such as 'gap(tpr()) <= 0.1'; may be repeated",
    )
    add(
        "--by",
        metavar="COLUMN",
        help="also audit each value of this column, such as a month, and measure drift",
    )
    add("--against", metavar="OLD", help="the model that MODEL would replace: who flips, and what changes")
    add_keep_flag(parser, "copy these columns to flips.csv, such as id,branch")
    add(
        "--groups",
        metavar="COLUMNS",
        help="those whose intersection is the group, such as sex,race; for logged decisions, or a model "
        "that was trained on group probabilities",
    )
    add(
        "--group-probabilities",
        metavar="COLUMNS",
        help="estimate the groups' rates from these, one for each group, such as p_white,p_black",
    )
    add("--min-group", type=int, metavar="ROWS", help="leave groups with fewer rows out of the verdicts")
    add(
        "--blank-is-group",
        action=argparse.BooleanOptionalAction,
        help="whether rows without a group are compared as one; by default as in training",
    )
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
    add = parser.add_argument_group(
        "logged decisions", "Audit any system's decisions, with no model."
    ).add_argument
    add("--decisions", metavar="COLUMN", help="what was decided: a label, or yes and no, or 1 and 0")
    add("--target", metavar="COLUMN", help="the true label; it may be blank where it is not known yet")
    add("--count", metavar="COLUMN", help="how many rows each row stands for, after a GROUP BY")
    add("--weight", metavar="COLUMN", help="how much each row counts in a rate")
    add("--positive", metavar="LABEL", action="append", help="the positive label; may be repeated")
    add(
        "--accepted",
        metavar="VALUE",
        action="append",
        help="a decision for the positive label; may be repeated",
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
    _check_flags(arguments)
    with stage("Loading libraries"):
        from derand_torch.app.audit import folder

    out = Path(arguments.out).expanduser() if arguments.out else None
    if out:
        asked = {
            "by": arguments.by,
            "drift_from": arguments.by and arguments.model,
            "against": arguments.against,
        }
        folder.require_free(out, filter(asked.get, asked), arguments.file)
    results, kept = _audit(arguments)
    if out:
        folder.write(out, results.to_json(), results.files(kept))
    print(*results.lines(), "", *_search_lines(results.search, arguments), sep="\n")
    flagged = {
        "fails": any(each.is_broken for each in results.statements),
        "unproven": any(each.verdict != "holds" for each in results.statements),
        "findings": results.search and results.search.findings,
    }
    return FLAGGED if any(flagged[reason] for reason in arguments.fail_on) else 0


def _check_flags(arguments: argparse.Namespace) -> None:
    if arguments.decisions is None:
        if arguments.model is None:
            raise DerandError("Name a model and then a file, or a file and its column of --decisions.")
        for flag in _OF_A_LOG:
            if getattr(arguments, flag) is not None:
                raise DerandError(f"--{flag} goes with --decisions. A model knows its own columns.")
    elif arguments.model is not None or arguments.against:
        raise DerandError("--decisions audits a file by itself. Leave out the models, or --decisions.")
    if arguments.groups and arguments.group_probabilities:
        raise DerandError("--group-probabilities take the place of --groups. Leave one out.")
    if arguments.keep and not (arguments.against and arguments.out):
        raise DerandError("--keep is for flips.csv, which takes --against and --out.")


def _audit(arguments: argparse.Namespace) -> tuple["Results", "pd.DataFrame"]:
    """The results, and the columns to `--keep`."""
    with stage("Loading libraries"):
        import pandas as pd

        from derand_torch.app.audit import against, reading
        from derand_torch.app.audit.results import Results
        from derand_torch.app.audit.stability import stability
        from derand_torch.saving.chunks import typed_chunks
        from derand_torch.saving.save_load import load
        from derand_torch.tables.text import column_names, column_of

    file = arguments.file
    options = read_options(arguments)
    confidence = arguments.confidence
    groups, probabilities = (
        column_names(each or "") for each in (arguments.groups, arguments.group_probabilities)
    )
    asked = reading.Asked(
        arguments.constraint, groups, probabilities, arguments.min_group, arguments.blank_is_group
    )
    comparison = None
    drift = None
    kept = pd.DataFrame()
    if arguments.decisions:
        flags = {name: getattr(arguments, name) for name in ("decisions", *_OF_A_LOG)}
        log = reading.Log(**flags)
        audited = reading.read_log(log, file, options, asked)
    else:
        model = load(arguments.model)
        audited = reading.read_for_model(model, file, options, asked)
        if arguments.keep:
            kept = pd.concat(typed_chunks(model, file, options, kept_columns(arguments)))
        if arguments.against:
            old = load(arguments.against)
            against.require_comparable(audited.schema, reading.schema_of(old))
            comparison = against.compare(audited, reading.decided_by(old, file, options), confidence)
        if arguments.by is not None:
            drift = stability(model, file, options, column_of(audited.frame, arguments.by), confidence)
    periods = None if arguments.by is None else audited.periods(arguments.by, confidence)
    return Results(
        audited.statement(confidence), _search(audited, arguments), periods, drift, comparison
    ), kept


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
