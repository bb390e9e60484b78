"""The config files. A command line is checked against them before any large library is loaded."""

from functools import cache
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

Config = dict[str, Any]

PACKAGE = Path(__file__).resolve().parents[2]
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"
OUTPUTS = Path("outputs")


@cache
def options(group: str) -> dict[str, Config]:
    """The files of a config group, by name, as they are written."""
    paths = sorted((CONF / group).glob("*.yaml"))
    return {path.stem: OmegaConf.to_container(OmegaConf.load(path)) for path in paths}  # type: ignore[misc]
