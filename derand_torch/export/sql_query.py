"""A distilled model as one SELECT. sqlglot quotes the user's names and values for each dialect."""

import csv
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial, reduce
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import sqlglot
from sqlglot import exp

from derand_torch.errors import DerandError, nearest
from derand_torch.export.artifact import MARK, Answers, Artifact, Runner, contract
from derand_torch.export.raw_columns import DAY, LARGEST, UNSEEN, Categories, Column, Numbers
from derand_torch.export.raw_model import MOST_LOG_ODDS, Among, Leaf, RawModel, Slope, Split, Tree
from derand_torch.tables.text import MISSING, PLACEHOLDERS
from derand_torch.tables.values import TRUTH

Sql = Any  # one of sqlglot's expressions


@dataclass(frozen=True)
class _Dialect:
    """What engines spell in ways of their own. Each formula is in its dialect, and takes `:x`."""

    microseconds: str  # since 1970, of a time without a zone
    nearest_integer: str  # of a double; a tie goes to the even one


DIALECTS = {
    "duckdb": _Dialect("EPOCH_US(:x)", "CAST(:x AS BIGINT)"),
    "spark": _Dialect(
        "TIMESTAMPDIFF(MICROSECOND, MAKE_TIMESTAMP_NTZ(1970, 1, 1, 0, 0, 0), :x)", "BIGINT(RINT(:x))"
    ),
    "postgres": _Dialect("EXTRACT(EPOCH FROM :x) * 1000000", "CAST(:x AS BIGINT)"),
}
_TYPES = {
    "number": "number",
    "boolean": "boolean, 1 and 0, or yes and no",
    "date": "date or timestamp, which with a time zone needs the session's to be UTC",
    "category": "category, compared as text, so load it as text",
}
_TERMS = 16  # in one bracket, since parsers limit the depth of an expression
_BITS = 63  # of a BIGINT, without its sign
_LARGEST_SINGLE = 1e38
_ROUNDS_TO_ZERO = 2.0**-150  # as a float32


def sql_artifact(raw: RawModel, dialect: str | None, table: str | None) -> Artifact:
    """Spark and PostgreSQL need a server, so their query is checked as DuckDB's dialect spells it."""
    if dialect not in DIALECTS:
        raise DerandError(f"--sql needs a --dialect that it knows. {nearest(dialect or '', DIALECTS)}")
    parts = next(csv.reader([table or ""], delimiter="."))
    if not parts or not all(parts) or len(parts) > 3:
        raise DerandError("--sql needs the table to read: --table NAME, SCHEMA.NAME or CATALOG.SCHEMA.NAME.")
    _require_nameable([raw.columns[place].name for place in raw.used], parts, dialect)
    negative, positive = raw.labels
    stated = contract(
        raw,
        f"The query reads these columns of the table {table!r}. NULL is missing, and so is the number NaN.",
        raw.used,
        _TYPES,
        f"It gives all the table's columns, then {raw.output_name('prediction')} ({positive!r} or "
        f"{negative!r}) and {raw.output_name('score')}.",
    )
    if dialect == "spark":
        stated += "\nSet spark.sql.codegen.wholeStage to false, or Spark logs errors for a large query."
    lines = [f"Written by {MARK}. The next export to this file replaces it.", *stated.splitlines()]
    comment = "".join(f"-- {_inert(line, dialect)}\n" for line in lines)
    query = _Query(raw, dialect).text(parts)
    runtime = "DuckDB" if dialect == "duckdb" else "DuckDB, with the query in DuckDB's dialect,"
    return Artifact(f"{comment}{query}\n".encode(), stated, runtime, "duckdb", partial(_start, raw))


def _require_nameable(columns: list[str], table: list[str], dialect: str) -> None:
    for name in [*columns, *table]:
        if not name or "\0" in name or (dialect == "spark" and "${" in name):
            raise DerandError(f"{dialect} has no way to quote the name {name!r}. Rename it, and train again.")
    spelled = Counter(name.lower() for name in columns)
    if dialect != "postgres" and (alike := [name for name in columns if spelled[name.lower()] > 1]):
        raise DerandError(
            f"{dialect} ignores the case of names, so it cannot tell column {alike[0]!r} from {alike[1]!r}. "
            "Rename one of them, and train again."
        )


def _inert(text: str, dialect: str) -> str:
    """Spark fills in `${variable}` before it parses a query, even in a string. There `\\{` is a brace."""
    return text.replace("${", r"$\{") if dialect == "spark" else text


class _Query:
    """Its steps cast the cells, read their values, and add up the margin. Each is computed once.

    A category becomes one bit in some whole numbers, so that a test is a mask. DuckDB runs `IN` as a join,
    which takes ten times as long.
    """

    def __init__(self, raw: RawModel, dialect: str) -> None:
        self.raw = raw
        self.dialect = dialect
        self.bits = {  # by column and code: which of the numbers has its bit, and which bit that is
            place: {code: divmod(rank, _BITS) for rank, code in enumerate(sorted(raw.tested_codes(place)))}
            for place in raw.used
            if isinstance(raw.columns[place], Categories)
        }

    def text(self, table: list[str]) -> str:
        raw = self.raw
        columns = {place: raw.columns[place] for place in raw.used}
        terms = [*map(self._tree, raw.trees), *map(self._slope, raw.slopes)]
        margin = _formula("CAST(:x AS DOUBLE) * :unit - :cut", x=_sum(terms), unit=raw.unit, cut=raw.cut)
        steps = [
            {f"cell_{place}": self._cell(column) for place, column in columns.items()},
            dict(pair for place, column in columns.items() for pair in self._values(place, column)),
            {"margin": margin},
        ]
        negative, positive = map(_constant, raw.labels)
        outputs = {
            "prediction": _case([(_name("margin") > 0, positive)], negative),
            "score": self._score(_name("margin")),
        }
        added = [exp.alias_(sql, raw.output_name(name), copy=False) for name, sql in outputs.items()]
        catalog, schema, name = [None, None, *table][-3:]
        source = exp.table_(str(name), schema, catalog, quoted=True, alias="derand_rows")
        join = _nested if self.dialect == "duckdb" else partial(_lateral, fenced=self.dialect == "postgres")
        query = join(source, [_aliased(step) for step in steps if step], added)
        return _inert(query.sql(self.dialect, copy=False), self.dialect)

    def _cell(self, column: Column) -> Sql:
        """A double, or a text."""
        cell = exp.column(column.name, "derand_rows", quoted=True)
        match column.type:
            case "category":
                return _formula("CAST(:x AS TEXT)", x=cell)
            case "boolean":
                return _formula("LOWER(TRIM(CAST(:x AS TEXT)))", x=cell)
            case "date":
                time = exp.cast(cell, "timestamp" if self.dialect == "postgres" else "timestampntz")
                microseconds = _formula(DIALECTS[self.dialect].microseconds, self.dialect, x=time)
                days = "CAST(FLOOR(CAST(:x AS DOUBLE) / 1000) AS DOUBLE) / :day"
                return _formula(days, x=microseconds, day=DAY)
        return _formula("CAST(:x AS DOUBLE)", x=cell)

    def _values(self, place: int, column: Column) -> Iterator[tuple[str, Sql]]:
        cell = _name(f"cell_{place}")
        if isinstance(column, Numbers):
            yield f"value_{place}", self._number(column, cell)
            return
        cases = [(cell.is_(exp.null()), column.missing)]
        cases += [(cell.eq(text), code) for text, code in _texts(column).items() if "\0" not in text]
        by_word = defaultdict(list)
        for condition, code in cases:
            if code in self.bits[place]:
                word, bit = self.bits[place][code]
                by_word[word].append((condition, _constant(1 << bit)))
        for word in {word for word, _ in self.bits[place].values()}:
            yield f"bits_{place}_{word}", _case(by_word[word], _constant(0))

    def _number(self, column: Numbers, cell: Sql) -> Sql:
        """A double that is NULL wherever it is missing."""
        if column.type == "boolean":
            words: dict[str, Any] = TRUTH | dict.fromkeys(MISSING + PLACEHOLDERS)
            known = [(cell.eq(word), _constant(truth)) for word, truth in words.items()]
            cell = _case(known, _formula("CAST(:x AS DOUBLE)", x=cell))
        for number in (math.nan, *column.placeholders):  # in SQL, NaN equals itself and exceeds every number
            cell = _formula("NULLIF(:x, :number)", x=cell, number=number)
        return cell

    def _tree(self, node: Tree) -> Sql:
        branches = []
        while isinstance(node, Split):
            condition, chosen, node = self._branch(node)
            branches.append((condition, self._tree(chosen)))
        assert isinstance(node, Leaf)
        return _case(branches, _constant(node.value))

    def _branch(self, split: Split) -> tuple[Sql, Tree, Tree]:
        """A condition, the branch for it, and the other. No condition holds for NULL, so that goes last."""
        test = split.test
        if isinstance(test, Among):
            return self._among(split.column, test), split.left, split.right
        value = _name(f"value_{split.column}")
        ends = [None, *test.edges, None]
        spans = [ends[first : first + 2] for first in range(test.missing_goes_left, len(ends) - 1, 2)]
        condition = reduce(partial(_binary, exp.Or), [_within(value.copy(), *span) for span in spans])
        return (
            (condition, split.right, split.left)
            if test.missing_goes_left
            else (condition, split.left, split.right)
        )

    def _among(self, place: int, test: Among) -> Sql:
        masks: Counter[int] = Counter()
        for word, bit in map(self.bits[place].__getitem__, test.codes):
            masks[word] += 1 << bit
        hits = [
            _formula("(:bits & :mask) <> 0", bits=_name(f"bits_{place}_{word}"), mask=mask)
            for word, mask in masks.items()
        ]
        return reduce(partial(_binary, exp.Or), hits)

    def _slope(self, slope: Slope) -> Sql:
        value = _name(f"value_{slope.column}")
        number = self._single(value, _LARGEST_SINGLE) if slope.feature.single else _clipped(value, LARGEST)
        steps = _formula(
            "(:x - :mean) / :scale * :steps",
            x=number,
            mean=slope.feature.mean,
            scale=slope.feature.scale,
            steps=slope.steps,
        )
        whole = _formula(
            DIALECTS[self.dialect].nearest_integer, self.dialect, x=self._single(steps, slope.limit)
        )
        term = "CASE WHEN :value IS NULL THEN 0 ELSE :whole * :weight END"
        return _formula(term, value=value, whole=whole, weight=slope.weight)

    def _single(self, number: Sql, limit: float) -> Sql:
        """Clipped, and rounded to float32. PostgreSQL raises an error if that rounds a number to zero."""
        number = _clipped(number, limit)
        if self.dialect == "postgres":
            number = _formula("CASE WHEN ABS(:x) <= :tiny THEN 0 ELSE :x END", x=number, tiny=_ROUNDS_TO_ZERO)
        return _formula("CAST(CAST(:x AS REAL) AS DOUBLE)", x=number)

    def _score(self, margin: Sql) -> Sql:
        line = ":log_odds + :slope * (:x - :start)"
        *pieces, (_, last) = [
            (margin <= _constant(piece.end), _formula(line, x=margin, **piece._asdict()))
            for piece in self.raw.link
        ]
        return _formula("1 / (1 + EXP(-:x))", x=_clipped(_case(pieces, last), MOST_LOG_ODDS))


def _texts(column: Categories) -> dict[str, int]:
    """The code of each text that a query knows."""
    texts = column.texts
    return _retyped({level: texts.get(level, UNSEEN) for level in column.levels}) | texts


def _retyped(codes: dict[str, int]) -> dict[str, int]:
    """The levels' codes by their texts in an engine that has loaded them all as booleans, or as times."""
    if all(level.lower() in TRUTH for level in codes):
        return {"true" if TRUTH[level.lower()] else "false": code for level, code in codes.items()}
    if all(re.fullmatch(r"\d\d?:\d\d(:\d\d)?", level) for level in codes):
        return {":".join([*level.split(":"), "00"][:3]).zfill(8): code for level, code in codes.items()}
    return {}


def _nested(source: Sql, steps: list[list[Sql]], added: list[Sql]) -> Sql:
    """Subqueries, since DuckDB would run a lateral step as a join."""
    for step in steps:
        source = exp.select("*", *step, copy=False).from_(source, copy=False).subquery(copy=False)
    own = exp.Star(except_=[exp.column(each.alias) for step in steps for each in step])
    return exp.select(own, *added, copy=False).from_(source, copy=False)


def _lateral(source: Sql, steps: list[list[Sql]], added: list[Sql], fenced: bool) -> Sql:
    """Without the fence of OFFSET 0, PostgreSQL would repeat a step wherever its result is used."""
    query = exp.select(f"{source.alias}.*", *added, copy=False).from_(source, copy=False)
    for number, step in enumerate(steps, 1):
        select = exp.select(*step, copy=False)
        subquery = (select.offset(0, copy=False) if fenced else select).subquery(copy=False)
        alias = exp.TableAlias(this=exp.to_identifier(f"derand_step_{number}"))
        query.append("joins", exp.Join(this=exp.Lateral(this=subquery, alias=alias), kind="CROSS"))
    return query


def _name(step: str) -> Sql:
    return exp.Column(this=exp.Identifier(this=f"derand_{step}", quoted=False))


def _aliased(step: dict[str, Sql]) -> list[Sql]:
    return [exp.Alias(this=sql, alias=_name(name).this) for name, sql in step.items()]


def _constant(value: Any) -> Sql:
    """A float gets an exponent, without which an engine would read it as a decimal."""
    if not isinstance(value, float):
        return exp.convert(value)
    if math.isfinite(value):
        return exp.Literal(this=np.format_float_scientific(value, trim="0"), is_string=False)
    word = "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return exp.cast(exp.convert(word), "double")


@cache
def _parsed(formula: str, dialect: str) -> Sql:
    return sqlglot.parse_one(formula, read=dialect)


def _formula(formula: str, dialect: str = "", /, **values: Any) -> Sql:
    """Our own SQL, with expressions or constants for its `:names`."""
    filled = _parsed(formula, dialect).copy()
    used = set()
    for blank in list(filled.find_all(exp.Placeholder)):
        value = values[blank.name]
        if not isinstance(value, exp.Expression):
            value = _constant(value)
        blank.replace(value.copy() if blank.name in used or value.parent else value)
        used.add(blank.name)
    return filled


def _binary(operator: Any, left: Sql, right: Sql) -> Sql:
    return operator(this=left, expression=right)


def _case(branches: list[tuple[Sql, Sql]], otherwise: Sql) -> Sql:
    ifs = [exp.If(this=condition, true=result) for condition, result in branches]
    return exp.Case(ifs=ifs, default=otherwise) if ifs else otherwise


def _within(value: Sql, low: float | None, high: float | None) -> Sql:
    bounds = [(operator, end) for operator, end in ((exp.GT, low), (exp.LTE, high)) if end is not None]
    if not bounds:
        return exp.not_(value.is_(exp.null()))
    comparisons = [_binary(operator, value.copy(), _constant(end)) for operator, end in bounds]
    return reduce(partial(_binary, exp.And), comparisons)


def _clipped(number: Sql, limit: float) -> Sql:
    return _formula("LEAST(GREATEST(:x, :low), :high)", x=number, low=-limit, high=limit)


def _sum(terms: list[Sql]) -> Sql:
    """In 64 bits, which the first term of each bracket asks for."""
    if len(terms) > _TERMS:
        size = max(_TERMS, math.ceil(len(terms) / _TERMS))
        brackets = [exp.Paren(this=_sum(terms[start : start + size])) for start in range(0, len(terms), size)]
        return reduce(partial(_binary, exp.Add), brackets)
    return reduce(partial(_binary, exp.Add), terms[1:], _formula("CAST(:x AS BIGINT)", x=terms[0]))


def _start(raw: RawModel) -> Runner:
    import duckdb

    query = _Query(raw, "duckdb").text(["rows"])
    names = [raw.output_name(name) for name in ("prediction", "score")]

    def run(frame: pd.DataFrame) -> Answers:
        texts = {name: frame[name].astype("string") for name in frame if frame[name].dtype.kind not in "fM"}
        with duckdb.connect() as connection:
            connection.register("rows", pa.Table.from_pandas(frame.assign(**texts), preserve_index=False))
            labels, scores = connection.sql(query).select(*names).fetchnumpy().values()
        return Answers(labels == raw.labels[1], scores=scores)

    return run
