"""The signs of exact linear scores, from a float32 product that costs a third as much.

Its error has a bound that holds for any order of summation, so it settles every row that is not that close
to a boundary. The others are left to the exact product.
"""

import torch
from torch import Tensor

from derand_torch.kernels.inputs import chunks
from derand_torch.kernels.linear_bank import LinearBank
from derand_torch.kernels.projection import Grid

_FEW_ROWS = 2048
# The bound grows with the number of features and with the ratio of their ranges, until it settles few rows.
_MOST_FEATURES = 1024
_MOST_RATIO = 32


def is_worth_screening(x: Tensor, grid: Grid) -> bool:
    return (
        x.is_cpu
        and len(x) >= _FEW_ROWS
        and x.shape[1] == grid.width <= _MOST_FEATURES
        and bool(grid.scale.max() <= _MOST_RATIO * grid.scale.min())
        and _products_keep_float32()
    )


def screen(x: Tensor, grid: Grid, bank: LinearBank, source: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Rough scores `[rows, members, heads]`, and the indices of the rows whose signs may be wrong."""
    weight = bank.directions.weight.double() * bank.directions.unit[:, None]
    # Divided by this, a score moves by at most 1 if every feature moves by a step of the grid.
    # The bias can absorb tiny products.
    size = (weight.abs().sum(1) + bank.bias.flatten().abs() * 2.0**-40).clamp(min=1e-300)
    products, largest = _rough_product(x, (weight / size[:, None] * grid.scale).float())
    shifts = (bank.bias[source] + offsets) / size.view_as(bank.bias)[source]
    scores = products.unflatten(0, bank.bias.shape).index_select(0, source).add_(shifts.float()[..., None])

    # Twice what rounding to the grid and float32's sums can do. The exact product clips, and this does not.
    steps = largest * grid.scale.max().item()
    error = 1 + (grid.width + 4) * 2.0**-23 * steps if steps <= 2.0**grid.bits else torch.inf
    is_settled = scores.flatten(0, 1).abs().amin(0) > error
    return scores.permute(2, 0, 1), (~is_settled).nonzero()[:, 0]


def _rough_product(x: Tensor, weight: Tensor) -> tuple[Tensor, float]:
    """`[k, rows]`, and the size of the largest value in `x`, or NaN if one is."""
    blocks = chunks(x)
    products = weight.new_empty(len(weight), len(x))
    ends: list[Tensor] = []
    for block, part in zip(blocks, products.split(len(blocks[0]), dim=1), strict=True):
        ends += block.aminmax()
        torch.mm(weight, block.T, out=part)
    return products, torch.stack(ends).abs().max().item()


def _products_keep_float32() -> bool:
    """Autocast, `set_float32_matmul_precision` and oneDNN's own settings each trade bits for speed."""
    fine = torch.full((64, 64), 1 + 2.0**-23, dtype=torch.float32)
    return bool((fine @ torch.eye(64, dtype=torch.float32) == fine).all())
