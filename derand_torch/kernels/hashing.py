"""Row fingerprints and pairwise independent hashes, in arithmetic that every runtime does exactly."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from derand_torch.kernels.inputs import as_matrix, product

BITS = 32
RANGE = 2**BITS  # k in the paper: positions, shifts and weights are integers out of this

# 32-bit words times 14-bit coefficients, summed 512 at a time, stay within the 53 bits of a float64.
_BLOCK = 512
_COEFFICIENT_BITS = 14
_SUMS = 4
_LARGEST = torch.finfo(torch.float32).max
_NAN = -(2.0**127) * 1.25  # what every NaN is hashed as


def mix(x: Tensor) -> Tensor:
    """A fixed bijection of int64 that scatters neighbouring values (SplitMix64's constants)."""
    for shift, factor in ((30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15)):
        x = _folded(x, shift).mul_(factor)
    return _folded(x, 31)


def _folded(x: Tensor, shift: int) -> Tensor:
    """x ^ (x >> shift), as if x had no sign."""
    high = x >> shift
    high &= 2 ** (64 - shift) - 1
    high ^= x
    return high


def pairwise_hash(cluster: Tensor, keys: Tensor, bits: int = BITS) -> Tensor:
    """h(c) = ((a₀c₀ + a₁c₁ + b) mod 2^(2·bits)) div 2^bits, where c₀ and c₁ are the halves of c.

    With `keys` = (a₀, a₁, b) uniform, the hashes of two clusters are independent and uniform on
    0..2^bits − 1. The offset b matters: without it cluster 0 always hashes to 0.

    >>> pairwise_hash(torch.tensor([0, 1, 7]), torch.tensor([5, 9, 6]), bits=2).tolist()
    [1, 2, 3]
    """
    mask = 2**bits - 1
    total = keys[0] * (cluster & mask) + keys[1] * ((cluster >> bits) & mask) + keys[2]
    return (total >> bits) & mask


def pairwise_shifts(numbers: Tensor, clusters: int) -> Tensor:
    """r_c = v₀ + Σ bit_τ(c)·v_τ: pairwise independent shifts from 1 + ⌈log₂ C⌉ random numbers.

    >>> pairwise_shifts(torch.tensor([100, 1, 10]), clusters=4).tolist()
    [100, 101, 110, 111]
    """
    index = torch.arange(clusters, device=numbers.device)
    bits = (index[:, None] >> torch.arange(len(numbers) - 1, device=numbers.device)) & 1
    return (numbers[0] + (bits * numbers[1:]).sum(1)) % RANGE


def fingerprint(tensors: Sequence[Tensor]) -> Tensor:
    """A 56-bit digest of each row's values, as int64 `[rows]`.

    Floats are read as float32, with −0 as +0 and all NaNs alike; integers are read whole. Trailing
    zeros add nothing, so the width to which a batch of tokens is padded does not matter.
    """
    digest = _digest(as_matrix(tensors[0]))
    for tensor in tensors[1:]:
        digest = mix(digest) + _digest(as_matrix(tensor))
    return digest


def _digest(x: Tensor) -> Tensor:
    words = 1 if x.is_floating_point() else 2
    width = x.shape[1] * words
    stream = mix(torch.arange(1, (width + 1) * _SUMS + 1, device=x.device)).view(width + 1, _SUMS)
    odd = stream[0] | 1
    coefficients = ((stream[1:] & (2**_COEFFICIENT_BITS - 1)) - 2 ** (_COEFFICIENT_BITS - 1)).double()
    blocks = zip(x.split(_BLOCK // words, dim=1), coefficients.split(_BLOCK), strict=True)
    first, *rest = (product(columns, weight, _words).long() for columns, weight in blocks)
    sums = sum(rest, first)
    return sum((sums[i] * odd[i] for i in range(1, _SUMS)), sums[0] * odd[0])


def _words(x: Tensor) -> Tensor:
    """Each value as signed 32-bit integers."""
    if not x.is_floating_point():
        x = x.long()
        halves = torch.stack([x & (RANGE - 1), (x >> BITS) & (RANGE - 1)], dim=2).flatten(1).double()
        return torch.where(halves < RANGE // 2, halves, halves - RANGE)
    x = x.float()
    if not torch.compiler.is_exporting() and x.is_cpu and _is_plain(x):
        return x.view(torch.int32)
    x = x.nan_to_num(_NAN, _LARGEST, -_LARGEST)
    if torch.compiler.is_exporting():
        return float_bits(x)
    return x.add_(0.0).view(torch.int32)  # adding zero turns −0 into +0


def _is_plain(x: Tensor) -> bool:
    """Whether all values are finite and none is −0. Looking costs half of what mending does."""
    return not x.numel() or (x.view(torch.int32).amin().item() > -(2**31) and math.isfinite(x.sum()))


def float_bits(x: Tensor) -> Tensor:
    """`x.view(torch.int32)` of finite float32 values, by arithmetic, because ONNX cannot reinterpret bits."""
    size = x.double().abs()
    powers = torch.tensor([2.0**e for e in range(-126, 129)], dtype=torch.float64, device=x.device)
    # The logarithm may round either way, so it starts low and the table settles it.
    low = (size.clamp(min=2.0**-126).log() * 1.4426950408889634 + 125.5).long().clamp(min=0)
    exponent = low + (size >= powers[low + 1]).long()
    magnitude = (exponent.double() + size / powers[exponent]) * 2**23
    return torch.where(x < 0, magnitude - 2**31, magnitude)
