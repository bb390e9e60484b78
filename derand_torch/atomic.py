"""Files and folders that appear whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from derand_torch.errors import DerandError


@contextmanager
def staged(path: str | Path, overwrite: bool = False) -> Iterator[Path]:
    """Yields a scratch path to make a file or folder at. It moves to `path` only if the block succeeds."""
    path = Path(path).expanduser().resolve()
    if not overwrite and path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise DerandError(f"{path} exists already. Remove it, or choose another name.")
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise DerandError(f"{path} is a device or a pipe. Give the name of a file.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".partial-", dir=path.parent) as scratch:
            new = Path(scratch, "new", path.name)
            new.parent.mkdir()
            yield new
            for file in filter(Path.is_file, (new, *new.rglob("*"))):
                with file.open("rb+") as opened:
                    os.fsync(opened.fileno())
            if new.is_dir() and overwrite:
                _swap(new, path, Path(scratch, "old"))
            else:
                new.replace(path)
    except OSError as error:
        raise DerandError(
            f"Could not write {path}: {error.strerror or error}. Check the path and the disk."
        ) from error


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
