"""Checks a command line before Hydra sees it, and lets users leave out Hydra's prefixes and quotes."""

import inspect
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from omegaconf import OmegaConf

from derand_torch.app.settings.files import CONF, options
from derand_torch.app.settings.interpolation import FORMULAS, NAMES_IN_TABLE
from derand_torch.app.settings.quoting import key_for, parse, quoted
from derand_torch.errors import DerandError, nearest

GROUPS = ("dataset", "task", "model", "solver", "strategy", "experiment")
_ABSENT_BY_DEFAULT = ("strategy", "experiment")
_OPEN = ("strategy.", "trainer.", "dataset.types", "dataset.bands")  # the config need not hold them yet
_OWN_CONFIGS = ("-cd", "--config-dir", "-cn", "--config-name", "-cp", "--config-path")
_FLAGS_WITH_VALUES = ("-c", "--cfg", "-p", "--package", "-i", "--info", *_OWN_CONFIGS)
_TYPE_OF = "dataset.types."
# Settings that hold the user's own names, which may look like numbers.
_NAMES = {"out", "tracking.experiment", "dataset.path", "dataset.types", "model.previous", *NAMES_IN_TABLE}
# Settings that hold a name unless they look like this: a sheet's position, or the splits' shares.
_NAMES_UNLESS = {"dataset.sheet": r"[1-9]\d*(,[1-9]\d*)*", "dataset.split": r"\[.*\]"}


@dataclass(frozen=True)
class _Own:
    """What the user brings along, whose settings we cannot know."""

    configs: bool
    classes: set[str]  # the groups whose `_target_` is set


@cache
def config_keys() -> list[str]:
    """Every key that some choice of groups offers, apart from the Trainer's arguments."""
    nodes: list[Any] = [OmegaConf.to_container(OmegaConf.load(CONF / "config.yaml"))]
    nodes += [{group: node} for group in GROUPS[:-1] for node in options(group).values()]
    return sorted({key for node in nodes for key in _keys(node)})


def rewrite(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The overrides in Hydra's syntax, and the flags."""
    overrides = []
    flags = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        if argument.startswith("-") or before in _FLAGS_WITH_VALUES:
            flags.append(argument)
        else:
            overrides.append(argument)
    own = _Own(
        configs=any(flag.startswith(_OWN_CONFIGS) for flag in flags),
        classes={match[1] for each in overrides if (match := re.match(r"\+*(\w+)\._target_=", each))},
    )
    rewritten = [_rewrite(override, own) for override in overrides]
    # Hydra refuses a second +strategy. Here the last counts, so that advice can be added to a command.
    replaced = [each for each in rewritten if each.startswith("+strategy=")][:-1]
    for override in replaced:
        rewritten.remove(override)
    return rewritten, flags


def _rewrite(argument: str, own: _Own) -> str:
    written, equals, value = argument.partition("=")
    key = written.lstrip("+~")
    if key.startswith("hydra"):
        return argument
    if not equals or written.startswith("~"):
        raise DerandError(f"{argument!r} sets nothing. Write key=value, such as +strategy=varbin or seed=1.")
    if key in GROUPS:
        if not own.configs:
            _check_choice(key, value)
        return f"{'+' if key in _ABSENT_BY_DEFAULT else ''}{key}={value}"
    if key.startswith(_TYPE_OF):
        return f"++{_TYPE_OF}{key_for(key.removeprefix(_TYPE_OF))}={quoted(value, as_text=True)}"
    return f"{_checked(written, own)}={_value(key, value, own)}"


def _checked(written: str, own: _Own) -> str:
    """The key, with the prefix that Hydra needs. Without a prefix, Hydra refuses what the config lacks."""
    key = written.lstrip("+")
    group = key.partition(".")[0]
    known = [*GROUPS, *config_keys()]
    if key.startswith("tr") and key not in known:  # only then is Lightning worth its seconds to import
        known += _trainer_keys()
    if group in GROUPS and group in own.classes:
        return f"++{key}"
    if key in known:  # a config that an earlier release wrote lacks the later keys
        return f"++{key}" if own.configs or key.startswith(_OPEN) else key
    if group in GROUPS and own.configs:
        return written
    raise DerandError(f"There is no setting {key!r}. {nearest(key, known)}")


def _value(key: str, value: str, own: _Own) -> str:
    is_name = not re.fullmatch(_NAMES_UNLESS[key], value) if key in _NAMES_UNLESS else key in _NAMES
    if (is_name or key in FORMULAS) and not own.configs:
        value = re.sub(r"(?<!\\)\$\{(?:([^}]*)\})?", _escaped_unless_setting, value)
    return quoted(value, as_text=is_name)


def _escaped_unless_setting(match: re.Match[str]) -> str:
    """`runs/${seed}` and `${now:%F}` may be Hydra's interpolations, but `cost ${k}` can only be a name."""
    inside = match[1] or ""
    is_setting = inside.startswith((".", "hydra.")) or inside.partition(".")[0] in (*GROUPS, "trainer")
    return match[0] if is_setting or ":" in inside or inside.strip() in config_keys() else f"\\{match[0]}"


def _check_choice(group: str, value: str) -> None:
    names = [name for name in options(group) if not name.startswith("_")]
    override = parse(value)
    if value.startswith("["):
        raise DerandError(f"A run takes one {group}. To try several, sweep: -m {group}={value.strip('[]')}")
    swept = override is not None and override.is_choice_sweep()
    for choice in override.sweep_string_iterator() if override and swept else [value.strip("'\"")]:
        if choice not in names and not choice.startswith("glob("):
            raise DerandError(f"There is no {group} {choice!r}. {nearest(choice, names)}")


def _keys(node: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in node.items():
        if name in ("defaults", "hydra", "name", "_target_"):
            continue
        if value and isinstance(value, dict):
            yield from _keys(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}"


def _trainer_keys() -> list[str]:
    from lightning import Trainer

    ours = ("callbacks", "plugins", "logger", "enable_checkpointing", "use_distributed_sampler")
    return [f"trainer.{name}" for name in inspect.signature(Trainer).parameters if name not in ours]
