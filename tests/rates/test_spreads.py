"""A gap over many groups is evaluated from its two ends. Going through every pair must give the same."""

import pytest
import torch

import derand_torch as dr
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import Labels
from derand_torch.rates.linear_forms import ONE, Expander, LinearForms

GROUPS = 9


def compiled_with_terms(*constraints, unknown=0):
    """Terms of 20 models, of which the last `unknown` groups have no rows."""
    random = torch.Generator().manual_seed(0)
    labels = Labels.of(torch.randint(2, (900,), generator=random), torch.arange(900) % GROUPS)
    compiled = CompiledProblem.of(dr.Problem(*constraints), 1, labels)
    labels = labels[labels.attributes["group"] < GROUPS - unknown]
    decisions = torch.randint(2, (len(labels), 20), generator=random)
    return compiled, compiled.terms(compiled.table(decisions, labels))


def test_only_whole_gaps_are_spreads():
    compiled, _ = compiled_with_terms(dr.error() <= 0.4, dr.equalized_odds(0.05))
    assert [spread.forms for spread in compiled.limits.spreads] == [slice(1, 73), slice(73, 145)]
    assert not compiled.limits[2:144].spreads


@pytest.mark.parametrize("unknown", [0, 3, GROUPS - 1])
def test_the_ends_give_what_the_pairs_do(unknown):
    constraints = dr.equalized_odds(0.05), dr.precision() >= 0.5, dr.four_fifths(0.9)
    compiled, terms = compiled_with_terms(*constraints, unknown=unknown)
    assert len(compiled.limits.spreads) == 3
    excess = compiled.excess(terms)
    torch.testing.assert_close(compiled.distance(terms), excess.nan_to_num(0).clamp(min=0).norm(dim=1))
    stated = excess[:, compiled.stated].nan_to_num(-9)
    torch.testing.assert_close(compiled.violation(terms), stated.amax(1))
    by_constraint = torch.stack([stated[0, compiled.owner[compiled.stated] == i].max() for i in range(4)])
    torch.testing.assert_close(compiled.figures(terms[0]).excess.nan_to_num(-9), by_constraint)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_bounded_gap_expands_as_any_formula_does(classes):
    excess = (2 * dr.gap(dr.tpr(), factor=0.8) <= 0.1).excess
    expander = Expander({"group": range(4)}, range(classes))
    direct = expander.bounded_gap(excess)
    general = LinearForms.of([weights | {ONE: constant} for weights, constant in expander.expand(excess)])
    assert direct.index.equal(general.index)
    assert direct.weight.equal(general.weight)
