"""Replaces some of a folder's files as one step, which can be undone even after a kill.

A folder that also holds the user's files cannot be replaced by one rename. So the moves are written down
first, and they count only once that plan is deleted. The caller keeps other processes out.
"""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from derand_torch.atomic import sync

_PLAN = "plan.json"


@contextmanager
def replacing(folder: Path, leaving: list[str], work: Path) -> Iterator[Path]:
    """Yields a path in `work` to make a folder at. Its files then take the place of those `leaving`."""
    try:
        yield work / "new"
        plan = {"leaving": leaving, "arriving": files_in(work / "new")}
        (work / "draft.json").write_text(json.dumps(plan), encoding="utf-8")
        sync(work)
        (work / "draft.json").rename(work / _PLAN)
        for source, destination in _moves(folder, work):
            os.renames(source, destination)
        (work / _PLAN).unlink()
    finally:
        undo(folder, work)


def undo(folder: Path, work: Path) -> None:
    """Take back a replacement that did not finish, if there is one, and clear `work`."""
    if (work / _PLAN).exists():
        for source, destination in reversed(_moves(folder, work)):
            if destination.exists() and not source.exists():
                os.renames(destination, source)
        (work / _PLAN).unlink()
    if work.exists():
        shutil.rmtree(work)


def files_in(folder: Path) -> list[str]:
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())


def _moves(folder: Path, work: Path) -> list[tuple[Path, Path]]:
    """All the old files leave before a new one arrives, so that two runs are never mixed."""
    plan = json.loads((work / _PLAN).read_bytes())
    leaving = [(folder / name, work / "old" / name) for name in plan["leaving"]]
    return leaving + [(work / "new" / name, folder / name) for name in plan["arriving"]]
