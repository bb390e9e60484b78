"""Which of a folder's files a run wrote."""

import json
import re
from base64 import b64encode
from hashlib import file_digest
from pathlib import Path

from derand_torch.app.report import PLOTS

STATE = ".derand"
RECORD = f"{STATE}/files.json"

# How release 0.1.0, which kept no record, began each of its files.
_BEGINNINGS = {
    "results.csv": rb"method,split,objective,violation,",
    "splits.csv": rb"row,split\r?\n",
    "frontier.csv": rb"slack,split,objective,violation,",
    "certificate.json": rb'\{.*"strategies": \{',
    "report.html": rb"<!doctype html>.*<footer>Written by derand_torch",
    "config.yaml": rb"seed: .*\ncheckpoint_seconds: .*_target_: derand_torch\.",
}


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
