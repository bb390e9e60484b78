"""What spares work in a large batch changes no decision. `explain` takes none of these shortcuts."""

import pytest
import torch
from helpers import people
from torch import nn

import derand_torch as dr
from derand_torch.kernels.hashing import fingerprint
from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.linear_bank import Zero
from derand_torch.kernels.members import Members
from derand_torch.kernels.output import Output
from derand_torch.kernels.screening import is_worth_screening, screen

ROWS = 3000


def members_and_rows(seed, features, heads):
    """Half of the rows lie on the first member's boundary, or at any distance up to far from it."""
    torch.manual_seed(seed)
    x = torch.randn(ROWS, features) * 10.0 ** (seed % 7 - 3) * (1 + 3 * torch.rand(features))
    networks = [nn.Linear(features, heads).requires_grad_(False) for _ in range(3)]
    for network in networks:
        network.bias *= x.std()
    offsets = torch.randn(5, heads) * x.std() / 4
    source = torch.tensor([0, 1, 2, 1, 3])
    members = Members.of([*networks, Zero(heads)], Output("binary", heads), Inputs((x,)), source, offsets)
    weight, near = networks[0].weight[0].double(), x[::2].double()
    distance = x.std() * torch.randn(len(near)) * 10 ** (-9 * torch.rand(len(near)))
    score = near @ weight + networks[0].bias[0] + offsets[0, 0] + distance
    x[::2] = near - score[:, None] * weight / weight.square().sum()
    return members, x


def exact_votes(members, x):
    return members(members.project(Inputs((x,))))


@pytest.mark.parametrize("heads", [1, 2])
@pytest.mark.parametrize("features", [2, 30, 1000])
@pytest.mark.parametrize("seed", range(4))
def test_screening_leaves_the_rows_near_a_boundary_to_the_exact_product(seed, features, heads):
    members, x = members_and_rows(seed, features, heads)
    assert is_worth_screening(x, members.grid)
    scores, doubtful = screen(x, members.grid, members.bank, members.source, members.offsets)
    expected = exact_votes(members, x)
    assert not torch.equal(members.output.decide(scores), expected), "float32 alone would have been right"
    assert len(doubtful) < 0.9 * ROWS
    assert torch.equal(members.votes(Inputs((x,))), expected)


@pytest.mark.parametrize("odd", [torch.nan, torch.inf, -torch.inf, 1e30, -50.0, 2.0])
def test_screening_agrees_on_values_that_the_exact_product_clips(odd):
    members, x = members_and_rows(0, 30, 1)
    x[:200] = x[:200].sign() * odd * torch.rand(200, 30)
    assert torch.equal(members.votes(Inputs((x,))), exact_votes(members, x))


def test_nothing_is_screened_where_float32_products_lose_bits():
    members, x = members_and_rows(0, 30, 1)
    expected = exact_votes(members, x)
    with torch.autocast("cpu"):
        assert not is_worth_screening(x, members.grid)
        assert torch.equal(members.votes(Inputs((x,))), expected)


def test_a_row_hashes_alike_whether_or_not_its_batch_needs_mending():
    x = torch.randn(50, 7, generator=torch.Generator().manual_seed(0))
    largest = torch.finfo().max
    for odd, same in (
        (-0.0, 0.0),
        (torch.inf, largest),
        (-torch.inf, -largest),
        (torch.nan, -(2.0**127) * 1.25),
    ):
        mended, plain = x.clone(), x.clone()
        mended[3, 2], plain[3, 2] = odd, same
        assert torch.equal(fingerprint([mended]), fingerprint([plain]))


@pytest.mark.parametrize("noise", [0.0, 0.1, 3.0], ids=["none contested", "few", "most"])
@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("strategy", [dr.Hashing(), dr.LSH()], ids=lambda strategy: strategy.name)
def test_rows_on_which_the_members_agree_need_no_position(strategy, classes, noise):
    torch.manual_seed(0)
    x, y, _ = people(ROWS)
    networks = [nn.Linear(5, 1 if classes == 2 else classes, bias=False) for _ in range(4)]
    shared = torch.randn_like(networks[0].weight)
    for network in networks:
        network.weight.data = shared + noise * torch.randn_like(shared)
    model = dr.Derandomize(model=strategy).fit(networks, [0.1, 0.2, 0.3, 0.4], x, y)["model"]
    contested = model.members.contested(exact_votes(model.members, x)).double().mean()
    assert (contested > 0, contested > 0.5) == (noise > 0, noise > 1)
    expected = model.explain(x).decision
    assert torch.equal(model(x), expected)
    assert torch.equal(torch.cat([model(row) for row in x[:50].split(1)]), expected[:50])


@pytest.mark.filterwarnings("ignore::derand_torch.DerandWarning")
@pytest.mark.parametrize("strategy", [dr.VarBin(), dr.Balanced(), dr.Hashing()], ids=lambda each: each.name)
def test_nor_do_those_of_a_boosted_model(strategy):
    x, y, group = people(800)
    classifier = dr.Classifier(constraints=[dr.equalized_odds(0.01)], strategy=strategy, smoothing=False)
    model = classifier.fit(x.numpy(), y.numpy(), group.numpy())._as_model()
    x, _ = model.encode(people(ROWS, seed=1)[0].numpy())
    why = model.module.explain(x)
    is_contested = (why.probability > 0) & (why.probability < 1)
    assert 0 < is_contested.sum() < ROWS / 2
    for rows in (slice(None), is_contested, ~is_contested):
        assert torch.equal(model(x[rows]), why.decision[rows])


def test_a_missing_key_is_refused_though_the_members_agree():
    x, y, _ = people(50)
    twins = [nn.Linear(5, 1)] * 2
    model = dr.Derandomize(dr.Hashing()).fit(twins, [0.5, 0.5], x, y, key=torch.arange(50))["hashing"]
    with pytest.raises(dr.DerandError, match="hashes on a key"):
        model(x)
