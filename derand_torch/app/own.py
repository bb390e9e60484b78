"""A user's own module or dataset, which a config names by `_target_`."""

import inspect
import sys
from pathlib import Path
from typing import Any

from hydra.utils import get_object

from derand_torch.app.settings import Config, build, options
from derand_torch.errors import DerandError


def has_own(config: Config, group: str) -> bool:
    return not config.get(group, {}).get("_target_", "derand_torch.").startswith("derand_torch.")


def find_in_working_folder() -> None:
    """`python train.py` finds the modules beside it, and so should `derand train`."""
    if (folder := str(Path.cwd())) not in sys.path:
        sys.path.append(folder)


def call_own(config: Config, group: str, **offered: Any) -> Any:
    """Call the group's target with the user's settings, and those of ours and of `offered` that it names."""
    node = config[group]
    try:
        named = inspect.signature(get_object(node["_target_"])).parameters
    except (ImportError, TypeError, ValueError) as error:
        raise DerandError(
            f"{group}._target_={node['_target_']} is not a class or function that can be imported "
            f"({error.__cause__ or error}). Give its full name, such as my_file.MyClass."
        ) from error
    ours = {key for option in options(group).values() for key in option}
    settings = {key: v for key, v in node.items() if key not in ours or (key in named and v is not None)}
    make = build(settings | {"_partial_": True})
    arguments = {name: value for name, value in offered.items() if name in named}
    try:
        inspect.signature(make).bind(**arguments)
    except (TypeError, ValueError) as error:
        raise DerandError(
            f"{group}._target_={node['_target_']} cannot be called with its settings: "
            f"{error.__cause__ or error}. Give it arguments as {group}.NAME=VALUE."
        ) from error
    return make(**arguments)
