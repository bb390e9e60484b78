"""Made-up rows on which an exported graph is compared with its model, which holds no real ones."""

import torch
from torch import Tensor

from derand_torch.errors import DerandError
from derand_torch.saving.model import Model

_MOST_ROWS = 4096
_MOST_NUMBERS = 2**21


def probe_rows(model: Model) -> tuple[Tensor, Tensor]:
    """Rows and keys of every size that training saw, dense and sparse, so as to reach all members."""
    grid = model.module.members.grid
    row = model.module.members.row
    if row is None:
        raise DerandError(
            "This model takes several inputs or a dict. Call torch.export.export on it yourself."
        )
    random = torch.Generator().manual_seed(0)
    rows = max(16, min(_MOST_ROWS, _MOST_NUMBERS // grid.width))
    x, draws = torch.rand(2, rows, grid.width, generator=random)
    density, size = torch.rand(2, rows, 1, generator=random)
    if row["floating"]:
        x = (2 * x - 1) * grid.largest().cpu() * size.square() * (draws < density)  # with some −0
    else:  # ids are valid up to the largest seen, which is at least half the bound
        x = (x * grid.largest().cpu() / 2).long()
    return x.view(rows, *row["shape"]), torch.randint(-(2**63), 2**63 - 1, (rows,), generator=random)
