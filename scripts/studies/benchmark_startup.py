"""How long whole commands take on Adult, where loading the libraries is most of the time."""

import gzip
import subprocess
import tempfile
import time
from itertools import islice
from pathlib import Path

from common import DERAND, SECONDS, measure, show

ROOT = Path(__file__).resolve().parents[2]
TRAIN = [*DERAND, "train", "+strategy=varbin"]
COMMANDS = {
    "--help": [*DERAND, "--help"],
    "train +strategy=varbin, cached": TRAIN,
    "train +strategy=varbin cache=false": [*TRAIN, "cache=false"],
    "predict, 100 rows": [*DERAND, "predict", "run/models/varbin", "rows.data"],
}
REPEATS = 3


def run(against: str | None) -> None:
    """The versions take turns, so that a busy spell of the machine hits both."""
    with tempfile.TemporaryDirectory() as scratch:
        sources = {"now": ROOT} | ({against: _unpacked(against, Path(scratch, "source"))} if against else {})
        folders = {name: tempfile.mkdtemp(dir=scratch) for name in sources}
        # Without bytecode, every start would compile the package again.
        using = {name: ["env", "PYTHONDONTWRITEBYTECODE=", f"PYTHONPATH={sources[name]}"] for name in sources}
        for name, folder in folders.items():
            measure([*using[name], *TRAIN, "out=run"], folder)
            Path(folder, "rows.data").write_text(_first_rows())
        rows = []
        for title, command in COMMANDS.items():
            turns = [
                [measure([*using[name], *command], folders[name])[0] for name in sources]
                for _ in range(REPEATS)
            ]
            least = [min(times) for times in zip(*turns, strict=True)]
            rows.append((title, *least, *(least[0] / earlier for earlier in least[1:])))
        waits = [_until_first_line([*using["now"], *TRAIN], folders["now"]) for _ in range(REPEATS)]
    header = ["derand", *(f"{name}, {SECONDS}" for name in sources), *["ratio"] * bool(against)]
    show("Whole commands", header, rows)
    print(f"\nA training prints its first line after {min(waits):.2f} s of wall time.")


def _unpacked(commit: str, folder: Path) -> Path:
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)
    return folder


def _first_rows() -> str:
    with gzip.open(ROOT / "derand_torch" / "data" / "datasets" / "adult.data.gz", "rt") as file:
        return "".join(islice(file, 100))


def _until_first_line(command: list[str], folder: str) -> float:
    start = time.perf_counter()
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        next(iter(process.stdout or ()))
        seconds = time.perf_counter() - start
        process.terminate()
    return seconds
