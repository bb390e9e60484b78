"""Puts a run's files into a folder that may hold an earlier run, and files of the user's.

Such a folder cannot be replaced by one rename. So the moves are written down first, and they count only once
that plan is deleted. Until then they can be undone, even after a kill.
"""

import itertools
import json
import os
import re
import shutil
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from hashlib import file_digest
from pathlib import Path

from filelock import FileLock

from derand_torch.app.output.report import PLOTS
from derand_torch.app.settings.files import OUTPUTS
from derand_torch.atomic import require_writable, staged, sync
from derand_torch.errors import DerandError

STATE = ".derand"
RECORD = f"{STATE}/files.json"
_UNFINISHED = f"{STATE}/unfinished"  # there until the run is tracked too
_SWAP = f"{STATE}/swap"
_PLAN = "plan.json"

# How the first release, which kept no record, began each of its files.
_BEGINNINGS = {
    "results.csv": rb"method,split,objective,violation,",
    "splits.csv": rb"row,split\r?\n",
    "frontier.csv": rb"slack,split,objective,violation,",
    "certificate.json": rb'\{.*"strategies": \{',
    "report.html": rb"<!doctype html>.*<footer>Written by derand_torch",
    "config.yaml": rb"seed: .*\ncheckpoint_seconds: .*_target_: derand_torch\.",
}


def check(out: Path, names: list[str], config: str, overwrite: bool) -> None:
    """Refuse now what `publish` would refuse after training, for files of these `names`."""
    if out.exists() and not out.is_dir():
        raise DerandError(f"out={out} is a file. Choose a folder.")
    require_writable(out)
    if not (out / STATE).exists():
        _replaceable(out, names, config, overwrite)
        return
    with _lock(out):
        undo(out, out / _SWAP)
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
        undo(out, out / _SWAP)
        config = (files / "config.yaml").read_text(encoding="utf-8")
        earlier = _replaceable(out, files_in(files), config, overwrite)
        earlier += [name for name in (RECORD, _UNFINISHED) if (out / name).exists()]
        with replacing(out, earlier, out / _SWAP) as new:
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
    with _lock(out):  # another run may be moving that file
        (out / _UNFINISHED).unlink(missing_ok=True)


def _lock(out: Path) -> FileLock:
    return FileLock(out / STATE / "lock")


def _copy(files: Path, new: Path) -> None:
    for name in files_in(files):
        (new / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(files / name, new / name)
    record(new, files_in(files))
    (new / _UNFINISHED).touch()


def _replaceable(out: Path, names: list[str], config: str, overwrite: bool) -> list[str]:
    """The files of the earlier run in `out`, if nothing stands in the way of writing `names` there."""
    earlier = own_files(out)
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


def record(folder: Path, names: list[str]) -> None:
    (folder / STATE).mkdir()
    digests = {name: _digest(folder / name) for name in names}
    (folder / RECORD).write_text(json.dumps(digests, indent=1), encoding="utf-8")


def own_files(folder: Path) -> list[str]:
    """The files that a run wrote there. One that was changed since is the user's."""
    try:
        digests = json.loads((folder / RECORD).read_bytes())
    except (FileNotFoundError, ValueError):
        return _recognised(folder)
    inside = [name for name in digests if not Path(name).anchor and ".." not in Path(name).parts]
    return [name for name in inside if _is_plain(folder / name) and _digest(folder / name) == digests[name]]


def _recognised(folder: Path) -> list[str]:
    """Without a record: the files that look like a run's, and the models and plots that those name."""
    contents = {name: (folder / name).read_bytes() for name in _BEGINNINGS if _is_plain(folder / name)}
    own = [name for name in contents if re.match(_BEGINNINGS[name], contents[name], re.DOTALL | re.I)]
    if not {"results.csv", "splits.csv"} <= set(own):
        return []
    for method in re.findall(rb"^(\w+),test,", contents["results.csv"], re.MULTILINE):
        model = [f"models/{method.decode()}/{file}" for file in ("model.json", "weights.safetensors")]
        own += [name for name in model if _is_plain(folder / name)]
    report = contents["report.html"] if "report.html" in own else b""
    for plot in filter(_is_plain, folder.glob("plots/*.png")):
        if plot.stem in PLOTS and b'base64,%s"' % b64encode(plot.read_bytes()) in report:
            own.append(f"plots/{plot.name}")
    return own


def _is_plain(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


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
