"""Matrix products that give the same bits in every batch, device and runtime.

Inputs and weights are rounded to integers small enough for every partial sum to stay below 2⁵³. Such
integers add exactly in float64, so the order in which a library adds them cannot matter.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from derand_torch.kernels.inputs import Inputs, chunks, product
from derand_torch.kernels.saved_module import SavedModule

_HEADROOM = 6  # bits: values up to 64 times the largest one seen in fitting are not clipped
_LANES = 4  # a float64 product is nearly twice as fast if its rows come in fours


def _power_of_two_above(x: Tensor) -> Tensor:
    return torch.exp2(torch.frexp(x.double()).exponent.double())


class Directions(SavedModule, tag="directions"):
    """`weight` `[k, width]` holds integers; `unit` `[k]` is the power of two that each counts in."""

    weight: Tensor
    unit: Tensor

    def __init__(self, weight: Tensor, unit: Tensor) -> None:
        super().__init__(weight=weight, unit=unit)


class Grid(SavedModule, tag="grid"):
    """Rounds feature j to a multiple of 1/`scale[j]`, of at most `bits` bits."""

    scale: Tensor
    bits: int

    def __init__(self, scale: Tensor, bits: int) -> None:
        super().__init__(scale=scale, bits=bits)

    @staticmethod
    def fit(x: Tensor) -> "Grid":
        largest = torch.stack([block.nan_to_num(0, 0, 0).abs().amax(0) for block in chunks(x)]).amax(0)
        bits = (53 - x.shape[1].bit_length() + _HEADROOM) // 2
        scale = 2.0 ** (bits - _HEADROOM) / _power_of_two_above(largest)
        return Grid(scale.clamp(max=2.0**126).float(), bits)

    @property
    def width(self) -> int:
        return len(self.scale)

    def largest(self) -> Tensor:
        """For each feature, the power of two above the largest size seen in fitting."""
        return 2.0 ** (self.bits - _HEADROOM) / self.scale

    def directions(self, weight: Tensor) -> Directions:
        """Round real weights `[k, width]` as finely as the 53 bits allow."""
        per_step = weight.to(self.scale.device).double() / self.scale.double()
        weight_bits = 53 - self.width.bit_length() - self.bits
        unit = _power_of_two_above(per_step.abs().amax(1)) / 2.0**weight_bits
        return Directions((per_step / unit[:, None]).round().long(), unit)

    def rounded(self, x: Tensor) -> Tensor:
        """The features as the products read them, in float64."""
        limit = 2.0**self.bits
        return (x * self.scale).clamp(-limit, limit).round().double() / self.scale

    def forward(self, x: Tensor, directions: Sequence[Directions]) -> list[Tensor]:
        """One pass over float32 `[rows, width]` gives float64 `[rows, k]` for each set of directions.

        A row that holds a NaN projects to zero.
        """
        weight = torch.cat([each.weight.double() * each.unit[:, None] for each in directions])
        sizes = [len(each.unit) for each in directions]
        sizes.append(-sum(sizes) % _LANES)
        weight = nn.functional.pad(weight, (0, 0, 0, sizes[-1]))
        limit = 2.0**self.bits
        products = product(x, weight.T, lambda block: (block * self.scale).clamp_(-limit, limit).round_())
        return [part.T for part in products.nan_to_num_(0.0, 0.0, 0.0).split(sizes)[:-1]]


class ProjectedBatch:
    """A batch as the parts of one model see it: its inputs, its keys, and all their projections.

    `inputs` are what is hashed and projected. `arguments`, which networks are called with, may hold more.
    """

    def __init__(self, inputs: Inputs, key: Tensor | None, grid: Grid | None, *readers: nn.Module) -> None:
        self.inputs = inputs
        self.arguments = inputs
        self.key = key
        wanted = [part for reader in readers for part in reader.modules() if isinstance(part, Directions)]
        projected = grid(inputs.features(grid.width), wanted) if grid and wanted else []
        self._along = dict(zip(wanted, projected, strict=True))
        self._clusters: dict[nn.Module, Tensor] = {}

    def clustered(self, clusters: nn.Module) -> Tensor:
        """Each row's cluster. Selectors that differ only in their random numbers share the work."""
        if clusters not in self._clusters:
            self._clusters[clusters] = clusters(self)
        return self._clusters[clusters]

    def along(self, directions: Directions) -> Tensor:
        return self._along[directions]
