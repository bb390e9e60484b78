"""Checks a command line before Hydra sees it, and lets users leave out Hydra's prefixes and quotes."""

import inspect
import re
from collections.abc import Iterator, Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import OmegaConf

from derand_torch.app.settings import CONF, options
from derand_torch.errors import DerandError, nearest

GROUPS = ("dataset", "task", "model", "solver", "strategy", "experiment")
_ABSENT_BY_DEFAULT = ("strategy", "experiment")
_OPEN = ("strategy.", "trainer.")  # settings that the composed config need not hold yet
_FLAGS_WITH_VALUES = {
    "-c",
    "--cfg",
    "-p",
    "--package",
    "-i",
    "--info",
    "-cd",
    "--config-dir",
    "-cn",
    "--config-name",
}


def config_keys() -> list[str]:
    """Every key that some choice of groups offers, apart from the Trainer's arguments."""
    nodes: list[Any] = [OmegaConf.to_container(OmegaConf.load(CONF / "config.yaml"))]
    nodes += [{group: node} for group in GROUPS[:-1] for node in options(group).values()]
    return sorted({key for node in nodes for key in _keys(node)})


def rewrite(arguments: Sequence[str]) -> list[str]:
    """The overrides in Hydra's syntax and then the flags, because Hydra takes no flag between overrides."""
    own_configs = any(each.startswith(("-cd", "--config-dir")) for each in arguments)
    overrides = []
    flags = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        if argument.startswith("-") or before in _FLAGS_WITH_VALUES:
            flags.append(argument)
        else:
            overrides.append(_rewrite(argument, own_configs))
    return overrides + flags


def _rewrite(argument: str, own_configs: bool) -> str:
    written, equals, value = argument.partition("=")
    key = written.lstrip("+~")
    if key.startswith("hydra"):
        return argument
    if not equals or written.startswith("~"):
        raise DerandError(f"{argument!r} sets nothing. Write key=value, such as +strategy=varbin or seed=1.")
    if key in GROUPS:
        if not own_configs:
            _check_choice(key, value)
        return f"{'+' if key in _ABSENT_BY_DEFAULT else ''}{key}={value}"
    known = [*GROUPS, *config_keys(), *(_trainer_keys() if key.startswith("tr") else ())]
    if key not in known:
        raise DerandError(f"There is no setting {key!r}. {nearest(key, known)}")
    return f"{'++' if key.startswith(_OPEN) else ''}{key}={value if _parse(key, value) else _quoted(value)}"


def _check_choice(group: str, value: str) -> None:
    names = [name for name in options(group) if not name.startswith("_")]
    override = _parse(group, value)
    if value.startswith("["):
        raise DerandError(f"A run takes one {group}. To try several, sweep: -m {group}={value.strip('[]')}")
    swept = override is not None and override.is_choice_sweep()
    for choice in override.sweep_string_iterator() if override and swept else [value.strip("'\"")]:
        if choice not in names and not choice.startswith("glob("):
            raise DerandError(f"There is no {group} {choice!r}. {nearest(choice, names)}")


def _parse(key: str, value: str) -> Override | None:
    try:
        return OverridesParser.create().parse_override(f"{key}={value}")
    except HydraException:
        return None


def _quoted(value: str) -> str:
    """
    >>> print(_quoted(">50K"), _quoted("[Größe, tpr(a=1, b=2) >= 0.9]"))
    ">50K" ["Größe","tpr(a=1, b=2) >= 0.9"]
    """
    if value.startswith("[") and value.endswith("]"):
        items = re.findall(r"""(?:\([^()]*(?:\([^()]*\)[^()]*)*\)|'[^']*'|"[^"]*"|[^,])+""", value[1:-1])
        quoted = (item if item[0] in "'\"" else _quoted(item) for item in map(str.strip, items) if item)
        return f"[{','.join(quoted)}]"
    return '"' + re.sub(r'(\\*)("|$)', lambda m: m[1] * 2 + (m[2] and '\\"'), value) + '"'


def _keys(node: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in node.items():
        if name in ("defaults", "hydra", "name", "_target_"):
            continue
        yield from _keys(value, f"{prefix}{name}.") if isinstance(value, dict) else [f"{prefix}{name}"]


def _trainer_keys() -> list[str]:
    from lightning import Trainer

    ours = ("callbacks", "plugins", "logger", "enable_checkpointing", "use_distributed_sampler")
    return [f"trainer.{name}" for name in inspect.signature(Trainer).parameters if name not in ours]
