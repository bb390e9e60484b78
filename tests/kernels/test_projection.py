from fractions import Fraction

import pytest
import torch

from derand_torch.kernels.clusters import interval_of
from derand_torch.kernels.projection import Grid


@pytest.mark.parametrize("width", [1, 100, 1023])
def test_products_equal_exact_arithmetic_even_at_the_largest_values(width):
    random = torch.Generator().manual_seed(width)
    x = torch.randn(6, width, generator=random) * 10.0 ** torch.randint(-6, 6, (width,), generator=random)
    grid = Grid.fit(x)
    directions = grid.directions((1 + torch.rand(2, width, generator=random)) * grid.scale)
    x[0], x[1], limit = torch.inf, x[1] * 50, 2**grid.bits
    for row, got in zip((x.double() * grid.scale).tolist(), grid(x, [directions])[0].tolist(), strict=True):
        steps = [round(max(-limit, min(limit, value))) for value in row]
        for weight, unit, value in zip(
            directions.weight.tolist(), directions.unit.tolist(), got, strict=True
        ):
            assert Fraction(value) == Fraction(unit) * sum(w * s for w, s in zip(weight, steps, strict=True))


def test_rounding_stays_close_to_the_real_product():
    random = torch.Generator().manual_seed(0)
    x, weight = torch.randn(500, 100, generator=random), torch.randn(3, 100, generator=random)
    grid = Grid.fit(x)
    assert (grid(x, [grid.directions(weight)])[0] - x.double() @ weight.double().T).abs().max() < 1e-3


def test_a_row_with_nan_projects_to_zero_and_leaves_the_others():
    x = torch.tensor([[1.0, 2.0], [torch.nan, 1.0]])
    grid = Grid.fit(x)
    assert grid(x, [grid.directions(torch.ones(1, 2))])[0].tolist() == [[3.0], [0.0]]


@pytest.mark.parametrize("count", [0, 1, 127, 5000])
@pytest.mark.parametrize("shape", [lambda x: x, lambda x: x**7, lambda x: (x * 30).round(), torch.zeros_like])
def test_the_table_look_up_equals_bucketize(count, shape):
    random = torch.Generator().manual_seed(0)
    edges, values = (shape(torch.randn(n, generator=random, dtype=torch.float64)) for n in (count, 10_000))
    edges = edges.sort().values
    beside = [edges.nextafter(torch.tensor(end, dtype=torch.float64)) for end in (-torch.inf, torch.inf)]
    values = torch.cat([values, values * 1e200, edges, *beside])
    assert torch.equal(interval_of(values, edges), torch.bucketize(values, edges))
