"""What cannot be counted or solved is refused in one line that names the cause."""

from itertools import repeat

import pytest
import torch

import derand_torch as dr
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import Labels

Y, GROUP = torch.tensor([0, 1, 0, 1]), torch.tensor([0, 0, 1, 1])


def compiled(*constraints, y=Y, group=GROUP, width=1, **settings):
    return CompiledProblem.of(dr.Problem(*constraints, **settings), width, Labels.of(y, group))


def many(groups):
    return {"y": torch.arange(2 * groups) % 2, "group": torch.arange(2 * groups) // 2}


CASES = {
    "only by a number": lambda: dr.tpr() / dr.fpr(),
    "finite numbers": lambda: dr.tpr() <= float("nan"),
    "divided by zero": lambda: dr.tpr() / 0,
    "not strict": lambda: dr.tpr() < 1,
    "two constraints": lambda: 0 <= dr.tpr() <= 1,
    "not a constraint": lambda: dr.Problem(dr.tpr() == 1),
    "plain rates": lambda: abs(abs(dr.tpr()) - 1),
    "one text or one number": lambda: dr.tpr(group=[0, 1]),
    "not inf": lambda: dr.tpr(group=float("inf")),
    "numbers a classifier's outputs": lambda: dr.tpr(head="a"),
    "no label=": lambda: dr.error(label=1),
    "low < high": lambda: dr.share(0.5, 0.2),
    "beta > 0": lambda: dr.fscore(0),
    r"Write churn\(reference": lambda: dr.churn(3),
    "may not pick one": lambda: dr.gap(dr.tpr(group=0)),
    "at most 1, not 80": lambda: dr.four_fifths(80),
    "0 or more": lambda: dr.equalized_odds(-0.1),
    "which way is better": lambda: dr.Problem(objective="tpr() + fpr()"),
    "only be maximised": lambda: dr.Problem(objective="minimize gmean()"),
    "not pushed down": lambda: dr.Problem(dr.worst(dr.tpr()) <= 0.5),
    r"max\(fnr\(\), fpr\(\)\) can be bounded from above": lambda: dr.Problem("max(fnr(), fpr()) >= 0.1"),
    "two or more rates": lambda: dr.maximum(dr.tpr()),
    r"dr.maximum\(a, b\)": lambda: max(dr.fnr(), dr.fpr()),
    r"worst\(\) takes a sum of plain rates": lambda: dr.worst(dr.gap(dr.tpr())),
    "Mine is a subclass of dr.Rate": lambda: dr.Problem(type("Mine", (dr.Rate,), {})() <= 0.1),
    "distinct names": lambda: dr.Problem(levels={"group": ["a", "a"]}),
    "not pushed up": lambda: dr.Problem(abs(dr.tpr() - dr.fpr()) >= 0.1),
    "whole objective": lambda: dr.Problem("gmean() >= 0.5"),
    "Did you mean 'group'": lambda: compiled("tpr(grop=0) >= 0.5"),
    "Did you mean 'Female'": lambda: compiled("tpr(group=Femal) >= 0", levels={"group": ["Female", "Male"]}),
    "no value 0": lambda: compiled("tpr(group=0) >= 0", levels={"group": [1, 2]}),
    "needs the column's names": lambda: compiled("tpr(group=Female) >= 0.5"),
    "name only 0 to 1": lambda: compiled(dr.equalized_odds(), levels={"group": ["a", "b"]}, **many(3)),
    "levels name 3 classes": lambda: compiled(levels={"label": ["a", "b", "c"]}),
    "holds only one": lambda: compiled(dr.equalized_odds(), group=0 * GROUP),
    r"fpr\(group=1\) is undefined.*no negative": lambda: compiled("fpr(group=1) <= 0.1").fitted_to(
        Labels.of(Y | GROUP, GROUP)
    ),
    "must name one": lambda: compiled("tpr() >= 0.5", width=3),
    "needs a head=": lambda: compiled("tpr(head=0) >= 0.5", width=2),
    "Regression takes": lambda: dr.Problem("share(0, 0.5) <= 0.5", "tpr() >= 0.5"),
    "y holds -1": lambda: compiled(y=2 * Y - 1),
    "y holds 0.5": lambda: compiled(y=Y / 2),
    "NaN": lambda: compiled(y=Y / Y),
    "whole numbers": lambda: compiled(dr.equalized_odds(), group=GROUP / 2),
    "Number its values": lambda: compiled(group=["a", "a", "b", "b"]),
    "one-hot": lambda: compiled(y=torch.eye(2)[Y]),
    "key must be integers": lambda: dr.Problem()(torch.zeros(4), Y, key=Y / 1),
    r"shape \[8\], but y has 4": lambda: dr.Problem()(torch.zeros(8), Y),
    "y has 0 rows": lambda: dr.Problem()(torch.zeros(4), Y[:0]),
    "2,000 constraints": lambda: dr.Problem(repeat(dr.tpr() >= 0)),
    "limit is 256": lambda: compiled(dr.equalized_odds(), **many(257)),
    "400,000 inequalities": lambda: compiled(sum(abs(dr.tpr() - i / 60) for i in range(60)) <= 1),
    "limit is 100,000": lambda: compiled(
        dr.error(**dict.fromkeys("abcdefghijklmnopq", 0)) <= 1, group=dict.fromkeys("abcdefghijklmnopq", Y)
    ),
    "too far apart": lambda: compiled("tpr(group=0) <= tpr(group=1e12)"),
    "nest 40 deep": lambda: dr.Problem("(" * 5000),
    "20,000 characters": lambda: dr.Problem("tpr() + " * 5000),
}


@pytest.mark.parametrize("message", CASES)
def test_refusal(message):
    with pytest.raises(dr.DerandError, match=message) as caught:
        CASES[message]()
    assert "\n" not in str(caught.value)


def test_the_most_groups_allowed_are_compared_pair_by_pair():
    assert len(compiled(dr.equal_opportunity(), **many(256)).limits) == 256 * 255


@pytest.mark.parametrize(
    "text, who",
    [
        ("precision() >= 90", "No"),
        ("worst(tpr()) >= 80", "No"),
        ("min(tpr(), tnr()) >= 1.5", "No"),
        ("equal_opportunity(2)", "Every"),
        ("abs(tpr(group=0) - tpr()) <= 5", "Every"),
        ("cost(fn=5) <= 20", "Every"),
    ],
)
def test_a_limit_out_of_range_is_flagged_when_it_is_stated(text, who):
    with pytest.warns(dr.DerandWarning, match=f"^{who} model meets .* write 0.05"):
        dr.Problem(text)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "text",
    [
        "tpr() >= 1",
        "equalized_odds(0)",
        "equalized_odds(1)",
        "four_fifths()",
        "cost(fn=5) <= 2",
        "gap(tpr() - fpr()) <= 1.5",
        "tpr() + tnr() >= 1.5",
        "squared_error() <= 40",
    ],
)
def test_a_limit_in_range_is_not(text):
    assert dr.Problem(text).constraints
