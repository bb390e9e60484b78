"""Keeps the caller's trade of bits for speed away from a shipped network, whose decisions it would change."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

_BACKENDS: Any = torch.backends
_OPERATORS = (
    _BACKENDS.cuda.matmul,
    _BACKENDS.cudnn.conv,  # TF32 unless told otherwise
    _BACKENDS.cudnn.rnn,
    _BACKENDS.mkldnn.matmul,
    _BACKENDS.mkldnn.conv,
    _BACKENDS.mkldnn.rnn,
)


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Without autocast, and without TF32 or bfloat16 inside float32 products."""
    is_cast = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    with (
        torch.autocast(device.type, enabled=False) if is_cast else nullcontext(),
        nullcontext() if torch.compiler.is_compiling() else _true_float32,
    ):
        yield


class _TrueFloat32:
    """These settings are the whole process's, so the first thread in sets them and the last out restores."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._restore = _set_true_float32()
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._restore()


def _set_true_float32() -> Callable[[], None]:
    """Returns what undoes it. torch has an overall switch and one for each operator, which must agree."""
    earlier = [operator.fp32_precision for operator in _OPERATORS]
    try:
        overall = torch.get_float32_matmul_precision()
    except RuntimeError:  # the caller has set only the operators' own
        overall = "highest"
    torch.set_float32_matmul_precision("highest")
    for operator in _OPERATORS:
        operator.fp32_precision = "ieee"

    def restore() -> None:
        torch.set_float32_matmul_precision(overall)
        for operator, precision in zip(_OPERATORS, earlier, strict=True):
            operator.fp32_precision = precision

    return restore


_true_float32 = _TrueFloat32()
