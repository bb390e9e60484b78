"""Finding a dataset's file: in DERAND_DATA_DIR, in the cache, or at its publisher."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import pandas as pd
import platformdirs

from derand_torch.errors import DerandError
from derand_torch.tables.reader import read_table
from derand_torch.tables.text import find_columns


def cache_folder() -> Path:
    return platformdirs.user_cache_path("derand_torch") / "datasets"


def local_file(name: str) -> Path | None:
    folder = os.environ.get("DERAND_DATA_DIR")
    path = Path(folder or "").expanduser() / name
    return path if folder and path.is_file() else None


@dataclass(frozen=True)
class Download:
    """A published file. A download is checked by its hash, or by its `rows` where no hash is known."""

    url: str
    columns: Sequence[str]  # the only ones kept, so that personal details go no further
    sha256: str | None = None
    rows: int | None = None
    headerless: bool = False

    @property
    def name(self) -> str:
        return self.url.rsplit("/", 1)[-1]

    def read(self) -> pd.DataFrame:
        if path := local_file(self.name):
            return self._table(path)
        path = self._fetch()
        try:
            table = self._table(path)
            if self.rows not in (None, len(table)):
                raise DerandError(f"{self.url} has {len(table):,} rows, not {self.rows:,}. {self._by_hand}")
        except DerandError:
            path.unlink(missing_ok=True)  # or the cache would serve the bad copy for good
            raise
        return table

    @property
    def _by_hand(self) -> str:
        return f"Put {self.name} from {self.url} in a folder and set DERAND_DATA_DIR to that folder."

    def _table(self, path: Path) -> pd.DataFrame:
        try:
            headerless = self.columns if self.headerless else ()
            table = read_table(path, expected=self.columns, headerless=headerless)
            return table[find_columns(self.columns, table.columns)]
        except DerandError as error:
            raise DerandError(f"{path} is not the published file. {error} {self._by_hand}") from error

    def _fetch(self) -> Path:
        import pooch
        from filelock import FileLock

        folder = cache_folder()
        downloader = pooch.HTTPDownloader(progressbar=find_spec("tqdm") is not None, timeout=30)
        known_hash = self.sha256 and f"sha256:{self.sha256}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / f"{self.name}.lock"):  # parallel runs download once
                return Path(pooch.retrieve(self.url, known_hash, self.name, folder, downloader=downloader))
        except OSError as error:
            raise DerandError(
                f"Cannot download {self.name} ({type(error).__name__}). {self._by_hand}"
            ) from error
        except ValueError as error:
            raise DerandError(
                f"The download of {self.name} has the wrong checksum. {self._by_hand}"
            ) from error
