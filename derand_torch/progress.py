"""Shows in a terminal that a long stage is running. Anywhere else it writes nothing."""

import os
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

_PATIENCE = 0.4  # seconds before a stage appears
_REFRESH = 0.1
_COUNTED = "{desc} |{bar:30}| {n:,}/{total:,} [{elapsed}<{remaining}]"
_OPEN_ENDED = "{desc}: {n:,} [{elapsed}]"
_TIMED = "{desc} [{elapsed}]"


def is_watched() -> bool:
    """Of a distributed run's processes, only the first reports."""
    return sys.stderr is not None and sys.stderr.isatty() and os.environ.get("LOCAL_RANK", "0") == "0"


@contextmanager
def stage(title: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """A line that counts the seconds, and goes when the block ends. It also serves as a decorator.

    The block may tell the yielded function how much more it has done. With a `total`, that fills a bar.
    """
    if not is_watched():
        yield lambda _: None
        return
    from tqdm import tqdm

    layout = _COUNTED if total else _TIMED
    bar = tqdm(
        desc=title, total=total, bar_format=layout, delay=_PATIENCE, leave=False, miniters=0, smoothing=0
    )
    ended = threading.Event()

    def advance(done: int) -> None:
        bar.n += done
        bar.bar_format = _COUNTED if total else _OPEN_ENDED

    def redraw() -> None:
        """In a thread of its own, since a stage may be one long call."""
        while not ended.wait(_REFRESH):
            bar.update(0)

    thread = threading.Thread(target=redraw, daemon=True)
    thread.start()
    try:
        yield advance
    finally:
        ended.set()
        thread.join()
        bar.close()


def counted(title: str, items: Collection[T]) -> Iterator[T]:
    """The `items`, as a stage that takes them one by one."""
    with stage(title, len(items)) as advance:
        for item in items:
            yield item
            advance(1)


def tell(line: str) -> None:
    """Write to the standard error, clear of any stages that are showing."""
    from tqdm import tqdm

    tqdm.write(line, file=sys.stderr)
