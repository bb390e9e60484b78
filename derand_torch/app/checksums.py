"""The checksum by which a certificate names a saved model."""

import json
from pathlib import Path

from derand_torch.saving.folder import DESCRIPTION


def checksum_of(model: Path) -> str:
    return json.loads((model / DESCRIPTION).read_bytes())["checksum"]
