"""The files that an audit writes. Those of an earlier audit are replaced, but no others."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from derand_torch.atomic import protect, staged
from derand_torch.errors import DerandError
from derand_torch.progress import stage
from derand_torch.tables.writing import write_table

_CERTIFICATE = "certificate.json"
_ALWAYS = (_CERTIFICATE, "rates.csv", "findings.csv")
# A further part's files, by the key of certificate.json that is set where an audit has that part.
_FILES_OF = {
    "by": ("periods.csv", "periods.png"),
    "drift_from": ("drift.csv", "drift.png"),
    "against": ("flips.csv",),
}


def require_free(out: Path, parts: Iterable[str], *inputs: str) -> None:
    if out.exists() and not out.is_dir():
        raise DerandError(f"{out} is a file. Give --out the name of a folder.")
    earlier = _earlier_files(out)
    for name in dict.fromkeys([*_files(parts), *earlier]):
        protect(out / name, *inputs)
        if (out / name).exists() and name not in earlier:
            what = "certificate" if name == _CERTIFICATE else name
            raise DerandError(f"{out} holds a {what} that no audit wrote. Choose another folder.")


@stage("Writing the audit's files")
def write(out: Path, document: Mapping[str, Any], files: Mapping[str, pd.DataFrame | bytes]) -> None:
    for name in set(_earlier_files(out)) - {*files, _CERTIFICATE}:  # they would pass for this audit's
        (out / name).unlink(missing_ok=True)
    certificate = json.dumps(document, indent=2, allow_nan=False).encode()
    for name, content in {**files, _CERTIFICATE: certificate}.items():
        if isinstance(content, bytes):
            with staged(out / name, overwrite=True) as scratch:
                scratch.write_bytes(content)
        else:
            write_table([content], out / name)


def _files(parts: Iterable[str]) -> list[str]:
    return [*_ALWAYS, *(name for part in parts for name in _FILES_OF[part])]


def _earlier_files(out: Path) -> list[str]:
    """A training run's folder holds a certificate too, but no findings."""
    with suppress(OSError, ValueError):
        document = json.loads((out / _CERTIFICATE).read_bytes())
        if "strategies" in document and (out / "findings.csv").exists():
            return _files(part for part in _FILES_OF if document.get(part))
    return []
