import math
from itertools import combinations, product

import pytest
import torch

from derand_torch.kernels.hashing import RANGE, fingerprint, float_bits, mix, pairwise_hash, pairwise_shifts


def dependent_pairs(values, size):
    """The pairs of columns of `[draws, clusters]` that are not jointly uniform on size × size."""
    counts = {
        (a, b): (values[:, a] * size + values[:, b]).bincount(minlength=size**2)
        for a, b in combinations(range(values.shape[1]), 2)
    }
    return [pair for pair, count in counts.items() if len(count.unique()) > 1]


def whole_family(offsets):
    keys = torch.tensor(list(product(range(16), range(16), offsets)))
    return torch.stack([pairwise_hash(torch.arange(16), key, bits=2) for key in keys])


def test_the_hash_family_is_exactly_pairwise_independent():
    assert dependent_pairs(whole_family(range(16)), 4) == []


def test_without_the_offset_it_is_not():
    assert {(0, other) for other in range(1, 16)} <= set(dependent_pairs(whole_family([0]), 4))


def test_the_full_size_hash_matches_unbounded_integers():
    random = torch.Generator().manual_seed(0)
    keys, clusters = (torch.randint(-(2**63), 2**63 - 1, (n,), generator=random) for n in (3, 500))
    a0, a1, b = keys.tolist()
    expected = [
        (a0 * (c % RANGE) + a1 * (c // RANGE % RANGE) + b) % 2**64 // RANGE for c in clusters.tolist()
    ]
    assert pairwise_hash(clusters, keys).tolist() == expected


def test_mix_gives_the_first_output_of_splitmix64():
    assert mix(torch.tensor(0x9E3779B97F4A7C15 - 2**64)).item() % 2**64 == 0xE220A8397B1DCDAF


@pytest.mark.parametrize("clusters", [2, 5, 8])
def test_shifts_are_pairwise_independent(clusters):
    quarter, count = RANGE // 4, 1 + math.ceil(math.log2(clusters))
    numbers = torch.tensor(list(product(range(4), repeat=count))) * quarter
    shifts = torch.stack([pairwise_shifts(each, clusters) for each in numbers])
    assert dependent_pairs(shifts // quarter, 4) == []


def test_float_bits_equal_the_bits_in_memory():
    random = torch.Generator().manual_seed(0)
    powers = torch.arange(255) << 23
    words = torch.cat(
        [torch.randint(0x7F800000, (200_000,), generator=random), powers, powers + 1, powers[1:] - 1]
    )
    x = words.int().view(torch.float32)
    x = torch.cat([x, -x[x != 0], torch.tensor([torch.finfo().max])])
    assert torch.equal(float_bits(x).long(), x.view(torch.int32).long())


def test_equal_values_hash_alike():
    other_nan = torch.tensor([-1234], dtype=torch.int32).view(torch.float32).item()
    x = torch.tensor([[0.0, math.nan, 0.1], [-0.0, other_nan, 0.1]])
    assert len(torch.cat([fingerprint([x]), fingerprint([x.double()])]).unique()) == 1
    assert x[1, 0].signbit(), "the input was changed"


def test_different_rows_hash_apart():
    pairs = torch.cartesian_prod(torch.arange(300), torch.arange(300))  # (1, 23) and (12, 3) among them
    for rows in (pairs, pairs.float(), pairs << 32, torch.eye(1200)):
        assert len(fingerprint([rows]).unique()) == len(rows)
    assert len(fingerprint([pairs[:, 0], pairs[:, 1]]).unique()) == len(pairs)


def test_padding_does_not_change_a_fingerprint():
    tokens = torch.arange(1, 41).view(8, 5)
    assert torch.equal(fingerprint([tokens]), fingerprint([torch.nn.functional.pad(tokens, (0, 700))]))


def test_a_wide_row_hashes_alike_alone_and_in_a_batch():
    x = torch.randn(300, 3000, generator=torch.Generator().manual_seed(0)) * 1e20
    assert torch.equal(fingerprint([x])[::30], torch.cat([fingerprint([row[None]]) for row in x[::30]]))
