"""Where the exact arithmetic runs, which needs float64."""

import torch

_CPU = torch.device("cpu")


def has_float64(device: torch.device) -> bool:
    """Apple's MPS has none."""
    if device.type in ("cpu", "cuda", "meta"):
        return True
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


def exact_device(device: torch.device) -> torch.device:
    """`device` itself, or the CPU in its place.

    >>> exact_device(torch.device("meta"))
    device(type='meta')
    """
    return device if has_float64(device) else _CPU
