"""Puts a run's files into a folder that may hold an earlier run, and files of the user's."""

import itertools
import shutil
from datetime import datetime
from pathlib import Path

from filelock import FileLock

from derand_torch.app import ownership, swap
from derand_torch.app.ownership import RECORD, STATE
from derand_torch.app.settings import OUTPUTS
from derand_torch.atomic import require_writable, staged
from derand_torch.errors import DerandError

_UNFINISHED = f"{STATE}/unfinished"  # there until the run is tracked too
_SWAP = f"{STATE}/swap"


def check(out: Path, names: list[str], config: str, overwrite: bool) -> None:
    """Refuse now what `publish` would refuse after training, for files of these `names`."""
    if out.exists() and not out.is_dir():
        raise DerandError(f"out={out} is a file. Choose a folder.")
    require_writable(out)
    if not (out / STATE).exists():
        _replaceable(out, names, config, overwrite)
        return
    with _lock(out):
        swap.undo(out, out / _SWAP)
        _replaceable(out, names, config, overwrite)


def publish(files: Path, out: Path, overwrite: bool) -> None:
    """Copy the folder `files` into `out`, in place of an earlier run. If that fails, `out` is as it was."""
    if not out.exists():
        try:
            with staged(out) as new:
                _copy(files, new)
            return
        except DerandError:
            if not out.exists():  # if it does, another run has just made it
                raise
    (out / STATE).mkdir(exist_ok=True)
    with _lock(out):
        swap.undo(out, out / _SWAP)
        config = (files / "config.yaml").read_text(encoding="utf-8")
        earlier = _replaceable(out, swap.files_in(files), config, overwrite)
        earlier += [name for name in (RECORD, _UNFINISHED) if (out / name).exists()]
        with swap.replacing(out, earlier, out / _SWAP) as new:
            _copy(files, new)


def publish_as_new(files: Path, name: str) -> Path:
    """Publish in a new folder under outputs/, and return that."""
    stem = f"{datetime.now():%Y%m%d-%H%M%S}-{name}"
    names = itertools.chain([stem], (f"{stem}-{attempt}" for attempt in itertools.count(2)))
    with FileLock(OUTPUTS / ".lock"):
        out = next(OUTPUTS / each for each in names if not (OUTPUTS / each).exists())
        publish(files, out, overwrite=False)
    return out


def mark_finished(out: Path) -> None:
    (out / _UNFINISHED).unlink(missing_ok=True)


def _lock(out: Path) -> FileLock:
    return FileLock(out / STATE / "lock")


def _copy(files: Path, new: Path) -> None:
    for name in swap.files_in(files):
        (new / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(files / name, new / name)
    ownership.record(new, swap.files_in(files))
    (new / _UNFINISHED).touch()


def _replaceable(out: Path, names: list[str], config: str, overwrite: bool) -> list[str]:
    """The files of the earlier run in `out`, if nothing stands in the way of writing `names` there."""
    earlier = ownership.own_files(out)
    for name in names:
        if name not in earlier and (obstacle := _obstacle(out, name)):
            raise DerandError(
                f"{obstacle} is in the way. No run wrote it, or it was changed since, so it is never "
                "replaced. Move it, or choose another out=."
            )
    if earlier and not (overwrite or _was_cut_short(out, earlier, config)):
        raise DerandError(f"{out} already holds a run. Choose another out=, or set overwrite=true.")
    for name in (*earlier, *names):
        require_writable(out / name)
        require_writable((out / name).parent)
    return earlier


def _obstacle(out: Path, name: str) -> Path | None:
    path = out / name
    if path.exists() or path.is_symlink():
        return path
    return next((out / folder for folder in Path(name).parents if (out / folder).is_file()), None)


def _was_cut_short(out: Path, earlier: list[str], config: str) -> bool:
    """Whether the earlier run is this very command's, which stopped before it was tracked."""
    if not ((out / _UNFINISHED).exists() and "config.yaml" in earlier):
        return False
    return (out / "config.yaml").read_text(encoding="utf-8") == config
