import json
import pickle
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import derand_torch as dr
from derand_torch.rates.expressions import Sum, restricted
from derand_torch.rates.parser import parse_constraints, parse_objective
from derand_torch.rates.problem import columns_of, from_json, to_json

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

numbers = st.floats(-1e6, 1e6) | st.integers(-9, 9)
values = st.text(max_size=5) | numbers | st.booleans()
names = st.sampled_from(["sex", "label", "head", "beta", "reference", "low", "a b", "é"]) | st.text(
    max_size=4
)
plain = st.one_of(
    st.builds(dr.error),
    st.builds(dr.tpr, label=st.none() | values, head=st.none() | st.integers(0, 9)),
    st.builds(dr.fscore, st.floats(0.1, 9)),
    st.builds(dr.churn, names),
    st.builds(dr.share, st.floats(0, 0.4), st.floats(0.5, 1)),
)
basics = st.builds(restricted, plain, st.dictionaries(names, values, max_size=2))


def sums(terms):
    weighted = st.lists(st.tuples(numbers, terms), min_size=1, max_size=3)
    return st.builds(lambda pairs, constant: sum(w * t for w, t in pairs) + constant, weighted, numbers)


rates = sums(
    basics
    | sums(basics).map(abs)
    | st.builds(dr.gap, plain | sums(plain), names, st.floats(0.1, 1))
    | st.builds(dr.maximum, st.builds(dr.worst, plain, names), basics)
)


def meaning(rate):
    """The same for a rate and for 1 times it."""
    whole = Sum.of(rate)
    return [(w, meaning(r.inner) if hasattr(r, "inner") else str(r)) for w, r in whole.terms], whole.constant


@seeded
@given(rates, rates | numbers, st.booleans())
def test_text_reads_back_as_the_same_constraint(left, right, at_most):
    constraint = left <= right if at_most else left >= right
    (read,) = parse_constraints(str(constraint))
    assert meaning(read.excess) == meaning(constraint.excess)
    assert str(read) == str(constraint)


CALLS = "tpr( tpr() fscore( churn( share( gap( worst( max( abs( gmean( equalized_odds( four_fifths("
OTHERS = "( ) ) , = == <= >= < + - * / 0 1 0.5 1e999 'a' ' \" group label head by True maximize __import__ ."
WORDS = [*CALLS.split(), *OTHERS.split(), "\n"]


@settings(seeded, max_examples=600)
@given(st.lists(st.sampled_from(WORDS), max_size=9).map(" ".join) | st.text(max_size=12))
def test_junk_is_read_or_pointed_at(text):
    for parse in (parse_constraints, parse_objective):
        try:
            assert parse(text)
        except dr.DerandError as error:
            place = re.fullmatch(r"Cannot read the expression at character (\d+): (.*)", str(error))
            assert place[2].startswith(re.sub(r"\s", " ", text[: int(place[1]) - 1])[-60:] + "▶")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("tpr(sex='Female') >= 0.95 * tpr()", dr.tpr(sex="Female") >= 0.95 * dr.tpr()),
        ('RECALL( sex == "O\'Hara", )>=.9', dr.tpr(sex="O'Hara") >= 0.9),
        ("tpr(sex=Female, kind=error) >= 1/2", dr.tpr(sex="Female", kind="error") >= 0.5),
        ("tpr(old=True, age=-1) <= 1e-1", dr.tpr(old=True, age=-1) <= 0.1),
        ("churn(old) <= 0.05", dr.churn("old") <= 0.05),
        ("gap(fpr(), race, factor=4/5) <= 0", dr.gap(dr.fpr(), "race", 0.8) <= 0),
        ("four_fifths(by=race)", dr.four_fifths(by="race")[0]),
        ("1 - 2 * -(tpr() - 1) / 4 <= 0", 0.5 * dr.tpr() + 0.5 <= 0),
    ],
)
def test_text_equals_python(text, expected):
    assert parse_constraints(text) == [expected]


def test_a_quoted_name_is_always_a_column():
    problem = dr.Problem("fscore(beta=2, 'beta'=3, 'label'=a, label=0) >= 0.5")
    rate = problem.constraints[0].left
    assert (rate.arguments, rate.where, rate.label) == ((2,), (("beta", 3), ("label", "a")), 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tpr() >= 0.9 * tprr()", r"\* ▶tprr\(\) .*Did you mean 'tpr'"),
        ("tpr() > 0.9", "▶> 0.9 +Expected <= or >="),
        ("abs(tpr) <= 1", r"▶tpr.*Write tpr\(\)"),
        ("tpr(sex='F) <= 1", "▶'F.*never closed"),
        ("tpr(a=1, a=2) <= 1", "▶a=2.*twice"),
        ("tpr(a=1, 'a'=2) <= 1", "each column once"),
        ("tpr() * fpr() <= 1", r"▶\*.*only by a number"),
        ("0 <= 1", "must hold a rate"),
        ("__import__('os') <= 1", "▶__import__.*no rate"),
    ],
)
def test_mistakes_are_pointed_at(text, message):
    with pytest.raises(dr.DerandError, match=message):
        dr.Problem(text)


def test_a_problem_survives_json():
    constraints = dr.equalized_odds(0.1, "race"), "churn(old, sex=F) <= 0.1"
    problem = dr.Problem(*constraints, objective="maximise positive_rate()", levels={"sex": ["F", "M"]})
    read = from_json(json.loads(json.dumps(to_json(problem))))
    assert (read.constraints, read.objective, read.maximize) == (
        problem.constraints,
        dr.positive_rate(),
        True,
    )
    assert read.levels == problem.levels
    assert columns_of(read) == (["sex"], ["race"], ["old"])


def test_a_problem_can_be_sent_to_another_process():
    problem = dr.Problem(dr.equalized_odds(), "fscore(2) >= 0.5")
    assert pickle.loads(pickle.dumps(problem)).constraints == problem.constraints
