"""Where the classes that older pickles name are now. Whoever moves or renames such a class adds a line."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MOVED = {
    "estimators.outside._Thresholds": "estimators.score_members._Thresholds",
    "estimators.outside.Chances": "estimators.score_members.Probabilities",
    "estimators.outside.Elsewhere": "estimators.score_members.Elsewhere",
    "estimators.outside.ThresholdMembers": "estimators.score_members.ThresholdMembers",
    "estimators.own_model.OwnModel": "conversion.user_estimator.OwnModel",
    "kernels.banks.Bank": "kernels.linear_bank.Bank",
    "kernels.banks.LinearBank": "kernels.linear_bank.LinearBank",
    "kernels.banks.Zero": "kernels.linear_bank.Zero",
    "kernels.heads.CellChances": "kernels.heads.CellProbabilities",
    "kernels.tree_logits.TreeLogits": "kernels.heads.TreeLogits",
}
_PREFIX = f"{__package__}."


def moved_from(module: str) -> Callable[[str], Any]:
    """The `__getattr__` of a module that has lost some of its names."""

    def find(name: str) -> Any:
        if (path := _MOVED.get(f"{module.removeprefix(_PREFIX)}.{name}")) is None:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        home, _, name = path.rpartition(".")
        return getattr(import_module(_PREFIX + home), name)

    return find


class _RemovedModules(Loader):
    """Stands in for those that no longer exist. Python asks it last."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        is_released = any(_PREFIX + path.rpartition(".")[0] == name for path in _MOVED)
        return ModuleSpec(name, self) if is_released else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = moved_from(module.__name__)


sys.meta_path.append(_RemovedModules())
