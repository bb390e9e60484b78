"""A nested value on disk: a folder of JSON and safetensors, with a format version and a checksum."""

import json
from hashlib import sha256
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor, nn

from derand_torch.atomic import staged
from derand_torch.errors import DerandError
from derand_torch.saving.tree import flatten, unflatten

FORMAT_VERSION = 3  # the newest that can be read
DESCRIPTION = "model.json"
WEIGHTS = "weights.safetensors"


def write(path: str | Path, tree: Any, overwrite: bool = False, version: int = 1) -> None:
    """Write the folder `path`. `overwrite` replaces an earlier one, but never anything else.

    `version` is the oldest format that can hold `tree`, so that older releases read what they can.
    """
    path = Path(path).expanduser()
    if overwrite and path.exists():
        overwrite = path.is_dir() and {file.name for file in path.iterdir()} <= {DESCRIPTION, WEIGHTS}
    tensors: dict[str, Tensor] = {}
    document = {"format_version": version, "content": flatten(tree, tensors)}
    weights = safetensors.torch.save(tensors)
    with staged(path, overwrite) as folder:
        folder.mkdir()
        (folder / WEIGHTS).write_bytes(weights)
        text = json.dumps({"checksum": _checksum(document, weights)} | document, indent=1)
        (folder / DESCRIPTION).write_text(text, "ascii")


def read(path: str | Path, network: nn.Module | None = None) -> Any:
    path = Path(path).expanduser()
    if not (path / DESCRIPTION).is_file():
        inside = sorted(file.parent for depth in ("*", "*/*") for file in path.glob(f"{depth}/{DESCRIPTION}"))
        hint = f"Did you mean {inside[0]}?" if inside else "Give a folder such as run/models/varbin."
        raise DerandError(f"{path} is not a saved model: it has no {DESCRIPTION}. {hint}")
    try:
        document = json.loads((path / DESCRIPTION).read_bytes())
        if document["format_version"] > FORMAT_VERSION:
            raise DerandError(
                f"{path} has format version {document['format_version']}, which is newer than this "
                f"derand_torch reads ({FORMAT_VERSION}). Upgrade derand_torch."
            )
        weights = (path / WEIGHTS).read_bytes()
        if document.pop("checksum") != _checksum(document, weights):
            raise _damaged(path, "its files do not match their checksum")
        return unflatten(document["content"], safetensors.torch.load(weights), network)
    except DerandError:
        raise
    except FileNotFoundError as error:
        raise _damaged(path, f"{WEIGHTS} is missing") from error
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise _damaged(path, f"{DESCRIPTION} is truncated or altered") from error


def _checksum(document: dict[str, Any], weights: bytes) -> str:
    """Taken over the JSON's values, so that a checkout which changes line ends does no harm."""
    digest = sha256(json.dumps(document, separators=(",", ":")).encode())
    digest.update(weights)
    return digest.hexdigest()


def _damaged(path: Path, cause: str) -> DerandError:
    return DerandError(f"{path} is damaged: {cause}. Restore it from a copy, or save it again.")
