import pytest

import derand_torch as dr
from derand_torch.app.output.wording import Words
from derand_torch.app.tasks import Task
from derand_torch.encoding.attributes import Attribute
from derand_torch.encoding.derived import Derived
from derand_torch.encoding.schema import Schema
from derand_torch.encoding.target import Target
from derand_torch.rates.basic import RATES

GROUPS = {"group": Attribute(["sex", "age"], [], {})}
LOANS = Words(Schema(Target("loan", "binary", ["bad", "good"]), [], GROUPS), Task(name="custom"))
CLIPPED = {"rings": Derived("rings", "clip", [5, 7])}
RINGS = Words(Schema(Target("rings", "multiclass", [5, 6, 7]), [], derived=CLIPPED), Task(name="custom"))
PRICES = Words(Schema(Target("price", "regression", low=100, high=300), []), Task(name="custom"))


@pytest.mark.parametrize(
    ("words", "text", "expected"),
    [
        (
            LOANS,
            "fpr(label='bad') <= 0.1",
            "decided “bad” among rows whose true loan is “good” is at most 0.1.",
        ),
        (LOANS, "gap(error()) <= 0.1", "wrong decisions differs by at most 0.1 between groups of sex & age."),
        (LOANS, "gap(positive_rate(), factor=0.8) <= 0", "“good” is at least 0.80 times that of any other"),
        (LOANS, "four_fifths(label=bad)", "“bad” is at least 0.80 times that of any other"),
        (LOANS, "1.25 * fpr() >= fpr(group=a)", "“a”) is at most 1.25 times the share decided “good”"),
        (LOANS, "max(worst(error()), 0.1) <= 0.2", "decisions in the worst group of sex & age; 0.1) is at"),
        (LOANS, "abs(positive_rate() - 0.3) <= 0.1", "“good” differs by at most 0.1 from 0.3."),
        (LOANS, "abs(error(group='a') - error()) <= 0", "between rows with sex & age “a” and all rows."),
        (LOANS, "accuracy(city='Rome') >= 0.9 * accuracy() - 0.1", "“Rome”) is at least 0.9 times the share"),
        (RINGS, "tpr(label=5) >= 0.5", "decided “5 or fewer” among"),
        (RINGS, "fpr(label=7) <= 0.5", "true rings is not “7 or more”"),
        (PRICES, "share(0.25, 0.5) <= 0.2", "predicted price from 150 to 200 is at most 0.2."),
    ],
)
def test_a_constraint_is_said_in_the_users_names(words, text, expected):
    (constraint,) = dr.Problem(text).constraints
    assert expected in words.constraint(constraint)


def test_every_rate_has_words_of_its_own():
    rates = {build(0, 0.5) if name == "share" else build() for name, build in RATES.items()}
    assert len({LOANS.expression(rate) for rate in rates}) == len(rates)
