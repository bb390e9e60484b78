"""Reads constraints and objectives from text, by recursive descent. Nothing in the text is executed.

constraint = sum (("<=" | ">=") sum)+ | preset call
sum        = product (("+" | "-") product)*
product    = factor (("*" | "/") factor)*
factor     = "-" factor | number | text | "(" sum ")" | name "(" argument, ... ")"
argument   = [(name | text) "="] (sum | bare word)
"""

import operator
import re
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, NoReturn

from derand_torch.errors import DerandError, nearest
from derand_torch.rates.basic import RATES
from derand_torch.rates.class_means import MEANS, ClassMean
from derand_torch.rates.expressions import (
    WORD,
    Basic,
    Constraint,
    Rate,
    gap,
    maximum,
    minimum,
    restricted,
    worst,
)
from derand_torch.rates.presets import PRESETS

MAX_DEPTH = 40
MAX_LENGTH = 20_000

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **RATES,
    "abs": abs,
    "gap": gap,
    "worst": worst,
    "max": maximum,
    "min": minimum,
    **PRESETS,
    **{name: partial(ClassMean, name) for name in MEANS},
}
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_TOKEN = re.compile(
    r"""\s*(?:(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)"""
    rf"|(?P<name>{WORD.pattern})"
    r"""|(?P<text>'(?:[^']|'')*'|"(?:[^"]|"")*")|(?P<symbol><=|>=|==|\S)|(?P<end>\Z))"""
)


class _Token(NamedTuple):
    kind: str
    text: str
    start: int


def parse_constraints(text: str) -> list[Constraint]:
    """
    >>> parse_constraints("0.1 <= tpr(sex='Female') - 0.95*tpr() <= 0.2")[1]
    tpr(sex='Female') - 0.95 * tpr() <= 0.2
    """
    parser = _Parser(text)
    sides = [parser.sum()]
    relations = list[_Token]()
    if isinstance(sides[0], list):
        parser.expect("")
        return sides[0]
    while parser.token.text or not relations:
        if parser.token.text not in ("<=", ">="):
            parser.fail("Expected <= or >=. For equality, bound abs(a - b).")
        relations.append(parser.advance())
        sides.append(parser.sum())
    constraints = []
    for relation, (left, right) in zip(relations, pairwise(sides), strict=True):
        if not isinstance(left, Rate) and not isinstance(right, Rate):
            parser.fail("One side must hold a rate, such as tpr().", relation)
        compare = operator.le if relation.text == "<=" else operator.ge
        constraints.append(parser.apply(relation, compare, left, right))
    return constraints


def parse_objective(text: str) -> tuple[Rate, bool | None]:
    """The rate, and whether to maximise it if the text says.

    >>> parse_objective("maximize tpr() - fpr()")
    (tpr() - fpr(), True)
    """
    parser = _Parser(text)
    maximize = None
    if parser.token.text.lower() in ("maximize", "maximise", "minimize", "minimise"):
        maximize = parser.advance().text.lower().startswith("max")
    first = parser.token
    rate = parser.sum()
    parser.expect("")
    if not isinstance(rate, Rate):
        parser.fail("An objective must hold a rate, such as error().", first)
    return rate, maximize


class _Parser:
    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            raise DerandError(f"An expression may have {MAX_LENGTH:,} characters. Split it into several.")
        self.text = text
        self.position = 0
        self.depth = 0
        self.tokens = [
            _Token(kind, match[kind], match.start(kind))
            for match in _TOKEN.finditer(text)
            if (kind := match.lastgroup)
        ]

    @property
    def token(self) -> _Token:
        return self.tokens[self.position]

    @property
    def following(self) -> str:
        return self.tokens[self.position + 1].text

    def advance(self) -> _Token:
        token = self.token
        self.position += token.kind != "end"
        return token

    def expect(self, symbol: str) -> None:
        if self.token.text != symbol:
            self.fail(f"Expected {symbol!r}." if symbol else "Expected the end.")
        self.advance()

    def fail(self, reason: str, token: _Token | None = None) -> NoReturn:
        start = (token or self.token).start
        before = self.text[max(0, start - 60) : start]
        after = self.text[start : start + 60]
        place = re.sub(r"\s", " ", f"{before}▶{after}")
        raise DerandError(f"Cannot read the expression at character {start + 1}: {place}  {reason}")

    def apply(self, token: _Token, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except DerandError as error:
            self.fail(str(error), token)
        except (TypeError, ArithmeticError):
            self.fail(f"{token.text!r} cannot take these values. Check their number, names and kinds.", token)

    def sum(self) -> Any:
        return self._chain(("+", "-"), lambda: self._chain(("*", "/"), self._factor))

    def _chain(self, symbols: tuple[str, str], operand: Callable[[], Any]) -> Any:
        value = operand()
        while self.token.text in symbols:
            token = self.advance()
            right = operand()
            if not all(isinstance(side, Rate | int | float) for side in (value, right)):
                self.fail("Only rates and numbers can be combined.", token)
            value = self.apply(token, _OPERATORS[token.text], value, right)
        return value

    def _factor(self) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            self.fail(f"Expressions may nest {MAX_DEPTH} deep.")
        token = self.advance()
        if token.kind == "number":
            value: Any = (
                int(token.text) if token.text.isdigit() and len(token.text) < 19 else float(token.text)
            )
        elif token.kind == "text":
            value = _unquote(token.text)
        elif token.kind == "name":
            value = self._call(token)
        elif token.text == "-":
            value = self.apply(token, operator.neg, self._factor())
        elif token.text == "(":
            value = self.sum()
            self.expect(")")
        else:
            self.fail(
                "This quote is never closed." if token.text in ("'", '"') else "Expected a rate or a number.",
                token,
            )
        self.depth -= 1
        return value

    def _call(self, name: _Token) -> Any:
        function = _FUNCTIONS.get(name.text.lower())
        if function is None:
            self.fail(f"There is no rate {name.text!r}. {nearest(name.text, _FUNCTIONS)}", name)
        if self.token.text != "(":
            self.fail(f"Write {name.text}().", name)
        args, keywords, columns = self._arguments()
        value = self.apply(name, function, *args, **keywords)
        if columns and not isinstance(value, Basic):
            self.fail("Only plain rates pick rows by column.", name)
        return self.apply(name, restricted, value, columns) if columns else value

    def _arguments(self) -> tuple[list[Any], dict[str, Any], dict[str, Any]]:
        """Those without a name, with one, and with a quoted one: always a column, even one called label."""
        args: list[Any] = []
        keywords: dict[str, Any] = {}
        columns: dict[str, Any] = {}
        self.expect("(")
        while self.token.text != ")":
            if self.token.kind in ("name", "text") and self.following in ("=", "=="):
                token = self.advance()
                _ = self.advance()
                named, key = (
                    (keywords, token.text) if token.kind == "name" else (columns, _unquote(token.text))
                )
                if key in named:
                    self.fail(f"{key!r} is given twice.", token)
                named[key] = self._value()
            else:
                args.append(self.sum() if self.token.text.lower() in RATES else self._value())
            if self.token.text != ",":
                break
            self.advance()
        self.expect(")")
        return args, keywords, columns

    def _value(self) -> Any:
        """A bare word such as Female is text, since shells and Hydra eat quotes."""
        bare = self.token.kind == "name" and self.following in (",", ")")
        return self.advance().text if bare else self.sum()


def _unquote(text: str) -> str:
    return text[1:-1].replace(text[0] * 2, text[0])
