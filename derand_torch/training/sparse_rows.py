"""Products with a batch that comes again at every step. One-hot columns make most of its numbers zero."""

from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

_FEWEST_NUMBERS = 2**18  # a smaller batch stays in the cache, where dense products are as quick
_DENSEST = 0.25


def attach_sparse_form(x: Tensor) -> None:
    """Where that saves time, `x` carries a sparse form of itself from now on, and must not change."""
    is_large_table = x.ndim == 2 and _FEWEST_NUMBERS <= x.numel() < 2**31
    if not (is_large_table and x.is_cpu and x.dtype == torch.float32 and not x.requires_grad):
        return
    is_entry = x.numpy() != 0
    if np.count_nonzero(is_entry) <= _DENSEST * x.numel():
        places = np.flatnonzero(is_entry).astype(np.int32)
        rows = csr_array((x.numpy().take(places), np.divmod(places, x.shape[1])), x.shape)
        vars(x)["sparse_form"] = rows, rows.T.tocsr()


def product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`."""
    if not torch.compiler.is_compiling() and hasattr(x, "sparse_form") and weight.dtype == x.dtype:
        return _SparseProduct.apply(*x.sparse_form, weight)
    return torch.mv(x, weight[0])[:, None] if len(weight) == 1 else x @ weight.T


class _SparseProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: csr_array, transposed: csr_array, weight: Tensor) -> Tensor:
        context.transposed = transposed
        return torch.from_numpy(x @ weight.detach().numpy().T)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        return None, None, torch.from_numpy(context.transposed @ gradient.numpy()).T
