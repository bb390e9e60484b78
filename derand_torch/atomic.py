"""Files and folders that appear whole or not at all."""

import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from derand_torch.errors import DerandError

_SCRATCH = re.compile(r"(\.partial-[a-z0-9_]{8})(\.lock)?")
_DESCRIPTOR = re.compile(r"/dev/(stdout|stderr|fd/\d+)|/proc/\w+/fd/\d+")


@contextmanager
def staged(path: str | Path, overwrite: bool = False) -> Iterator[Path]:
    """Yields a scratch path to make a file or folder at. It moves to `path` only if the block succeeds."""
    if is_stream(path):
        raise DerandError(f"{path} is a device or a pipe. Give the name of a file.")
    path = Path(path).expanduser().resolve()
    if not overwrite and path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise DerandError(f"{path} exists already. Remove it, or choose another name.")
    require_writable(path)
    try:
        with scratch_in(path.parent) as new:
            yield new / path.name
            sync(new)
            _move(new / path.name, path, overwrite)
    except OSError as error:
        raise DerandError(
            f"Could not write {path}: {error.strerror or error}. Check the path and the disk."
        ) from error


@contextmanager
def scratch_in(parent: Path) -> Iterator[Path]:
    """Yields an empty folder that lasts for the block. Those that killed processes left are cleared."""
    parent.mkdir(parents=True, exist_ok=True)
    for name in {match[1] for each in parent.glob(".partial-*") if (match := _SCRATCH.fullmatch(each.name))}:
        if {each.name for each in (parent / name).glob("*")} <= {"new", "old"}:
            with (
                suppress(OSError),
                _owning(parent / name, wait=False),
            ):  # its owner may be alive, or another user
                pass
    # Another writer may be trying the new lock just now, to see whether it is abandoned.
    with _owning(parent / f".partial-{secrets.token_hex(4)}", wait=True) as scratch:
        (scratch / "new").mkdir(parents=True)
        yield scratch / "new"


@contextmanager
def _owning(scratch: Path, wait: bool) -> Iterator[Path]:
    """The system drops a dead process's locks, which tells an abandoned folder from one in use."""
    lock = FileLock(f"{scratch}.lock")
    lock.acquire(blocking=wait)
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        lock.release()
        with suppress(OSError):
            Path(lock.lock_file).unlink()


def sync(folder: Path) -> None:
    """Put the files on the disk, so that a power cut after their move does not leave them empty."""
    for file in filter(Path.is_file, folder.rglob("*")):
        with file.open("rb+") as opened:
            os.fsync(opened.fileno())


def _move(new: Path, path: Path, overwrite: bool) -> None:
    if new.is_dir() and overwrite:
        _swap(new, path, new.parent.with_name("old"))
        return
    if new.is_dir() and path.is_dir():
        path.rmdir()  # Windows renames nothing onto a folder, not even an empty one
    elif path.is_file():
        shutil.copymode(path, new)  # a private file stays private
    new.replace(path)


def _swap(new: Path, path: Path, old: Path) -> None:
    """A folder cannot be renamed onto one that holds files, so that one steps aside first."""
    with suppress(FileNotFoundError):
        path.rename(old)
    try:
        new.rename(path)
    except OSError:
        if not path.exists():  # if it does, another writer has just replaced it, which is as good
            raise
    finally:
        if old.exists() and not path.exists():
            old.rename(path)


def protect(out: str | Path, *inputs: str | Path) -> None:
    """Refuse an output that would replace one of the files, or a file in one of the folders, `inputs`."""
    out = Path(out).expanduser().resolve()
    if out.is_dir():
        raise DerandError(f"{out} is a folder. Give the name of a file to write.")
    for source in (Path(each).expanduser() for each in inputs):
        if out.exists() and source.exists() and (out.samefile(source) or out.parent.samefile(source)):
            raise DerandError(f"Writing {out} would overwrite an input. Choose another name.")


def require_writable(path: Path) -> None:
    """Refuse a read-only `path`, or one that cannot be created. A rename would replace it regardless."""
    existing = next(each for each in (path, *path.absolute().parents) if each.exists())
    if existing != path and not existing.is_dir():
        raise DerandError(f"Could not write {path}: {existing} is a file. Choose another place.")
    # The mode counts for administrators too, whom the system lets write anywhere.
    if not (os.access(existing, os.W_OK) and existing.stat().st_mode & 0o222):
        raise DerandError(f"{existing} is read-only. Make it writable, or choose another place.")


def is_stream(path: str | Path) -> bool:
    """Whether `path` is a device, a pipe, or a name such as /dev/stdout for what is open already."""
    path = Path(path).expanduser().absolute()
    return bool(_DESCRIPTOR.fullmatch(str(path))) or (path.exists() and not (path.is_file() or path.is_dir()))
