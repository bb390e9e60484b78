"""Train under rate constraints, then ship one deterministic model that keeps the rates.

The names in `__all__` are the public interface. Subpackages are private and may change.
"""

import sys
from importlib import import_module
from typing import Any

from derand_torch import released_paths  # noqa: F401  (so that older pickles load)

__version__ = "0.3.0"

# Imported on first use, so that loading a model pulls in neither Lightning nor SciPy.
_EXPORTS = {
    "errors": ["DerandError", "DerandWarning"],
    "rates.basic": [
        "accuracy", "churn", "cost", "error", "fnr", "fpr", "fscore", "positive_rate", "precision", "recall",
        "share", "squared_error", "tnr", "tpr",
    ],
    "rates.expressions": ["Constraint", "Rate", "gap", "maximum", "minimum", "worst"],
    "rates.presets": ["demographic_parity", "equal_opportunity", "equalized_odds", "four_fifths"],
    "rates.problem": ["Problem"],
    "strategies.auto": ["Auto"],
    "strategies.balanced": ["Balanced"],
    "strategies.base": ["Strategy"],
    "strategies.best_iterate": ["BestIterate"],
    "strategies.draw": ["Draw"],
    "strategies.hashing": ["Hashing"],
    "strategies.lsh": ["LSH"],
    "strategies.threshold": ["Threshold"],
    "strategies.varbin": ["VarBin"],
    "distillation.distill": ["Distill"],
    "estimators.classifier": ["Classifier"],
    "estimators.certifying": ["certify"],
    "estimators.logged": ["certify_decisions"],
    "estimators.wrappers": ["from_fairlearn", "from_probabilities", "from_scorer"],
    "saving.save_load": ["load", "save"],
    "export.formats": ["export_lightgbm", "export_onnx", "export_sql"],
    "training.derandomize": ["Derandomize"],
    "training.lagrangian": ["Lagrangian"],
    "training.metrics": ["Objective", "Violation"],
    "training.modules": ["Linear", "MLP"],
}  # fmt: skip
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}

__all__ = sorted(_MODULE_OF)

if "torch" in sys.modules:  # a checkpoint that holds a Problem may be loaded before `Problem` is first used
    import_module(f"{__name__}.rates.problem")


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
