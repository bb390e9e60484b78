"""A file's format, told by its first bytes once it is unpacked. Its name has no say."""

import gzip
import re
from pathlib import Path
from typing import IO, Literal, cast
from zipfile import ZipFile

from derand_torch.errors import DerandError

_ZIP = b"PK\x03\x04"
_WORKBOOK_PARTS = {"[Content_Types].xml", "mimetype"}  # xlsx and OpenDocument files are zip archives too
_HEAD_BYTES = 2**16  # an ARFF file may open with pages of comments
_UNREAD_FORMATS = {
    "an ARFF file": rb"(?i)(?:\s*+%.*+)*+\s*@relation\s",
    "a JSON file": rb'\s*(?:\[\s*)?\{\s*"',
    "an HTML or XML file": rb"(?i)\s*<(?:\?xml|!doctype|html|table)\b",
    "an xls workbook, or one with a password": rb"\xd0\xcf\x11\xe0",
    "an OpenDocument file": rb"(?s)PK.{28}mimetypeapplication/vnd\.oasis",
    "a Feather or Arrow file": rb"ARROW1\0",
    "an SQLite database": rb"SQLite format 3\0",
    "a Stata file": rb"<stata_dta>",
    "an SPSS file": rb"\$FL[23]@",
    "a PDF file": rb"%PDF-",
    "a tar archive": rb"(?s).{257}ustar[\0 ][0 ]",
    "compressed with bzip2": rb"BZh\d1AY&SY",
    "compressed with xz": rb"\xfd7zXZ",
    "compressed with Zstandard": rb"\x28\xb5\x2f\xfd",
    "a 7-Zip archive": rb"7z\xbc\xaf",
}


def format_of(path: Path) -> Literal["parquet", "xlsx", "text"]:
    with open_bytes(path) as file:
        head = file.read(_HEAD_BYTES).removeprefix(b"\xef\xbb\xbf")
    for name, signature in _UNREAD_FORMATS.items():
        if re.match(signature, head):
            raise DerandError(f"{path} is {name}, which is not read. Save its table as CSV, Parquet or xlsx.")
    if head.startswith(b"PAR1"):
        return "parquet"
    return "xlsx" if head.startswith(_ZIP) else "text"


def open_bytes(path: Path) -> IO[bytes]:
    """The file's content, or that of the one file that it holds gzipped or zipped."""
    with path.open("rb") as file:
        head = file.read(len(_ZIP))
    if head.startswith(b"\x1f\x8b"):
        return cast(IO[bytes], gzip.open(path))
    if head == _ZIP:
        with ZipFile(path) as archive:
            if _WORKBOOK_PARTS.isdisjoint(archive.namelist()):
                return _only_file(path, archive)
    return path.open("rb")


def _only_file(path: Path, archive: ZipFile) -> IO[bytes]:
    # macOS adds hidden files of its own.
    names = [name for name in archive.namelist() if not name.endswith("/") and Path(name).name[:1] != "."]
    if len(names) != 1:
        raise DerandError(f"{path} is a zip archive of {len(names):,} files. Unpack it, and name one.")
    try:
        return archive.open(names[0])  # it stays open when the archive is closed
    except RuntimeError as error:
        raise DerandError(
            f"{path} is a zip archive with a password or an unusual compression. Unpack it first."
        ) from error
