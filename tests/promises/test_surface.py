"""Pins what programs may rely on. The product may offer more than surface.txt lists, but never less."""

import argparse
import inspect
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import derand_torch as dr
from derand_torch.app.cli import COMMANDS
from derand_torch.app.overrides import GROUPS, config_keys
from derand_torch.app.settings import options
from derand_torch.estimators.stable import StableModel
from derand_torch.kernels.deterministic import Deterministic
from derand_torch.saving.model import Model

PINNED = Path(__file__).with_name("surface.txt").read_text(encoding="utf-8").splitlines()
METHODS = {
    dr.Problem: ["__call__"],
    dr.Derandomize: ["fit"],
    dr.Objective: ["update", "compute"],
    dr.Violation: ["update", "compute"],
    Deterministic: ["forward", "explain"],
    Model: ["forward", "predict", "explain", "encode"],
    StableModel: ["predict", "probabilities"],
}


def pinned(*kinds):
    return {line for line in PINNED if line.startswith(kinds)}


def parameters(name, function):
    yield f"python {name}"
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        place = position if each.kind <= each.POSITIONAL_OR_KEYWORD else each.kind.name.lower()
        plain = isinstance(each.default, int | float | str | tuple | None)
        default = "" if each.default is each.empty else f"={each.default!r}" if plain else "=..."
        yield f"python {name} {place} {each.name}{default}"


def surface():
    for name in dr.__all__:
        only_a_type = name in ("DerandError", "DerandWarning", "Rate", "Constraint")
        yield from [f"python {name}"] if only_a_type else parameters(name, getattr(dr, name))
    for owner, methods in METHODS.items():
        for method in methods:
            yield from parameters(f"{owner.__name__}.{method}", getattr(owner, method))
    for name in COMMANDS:
        yield f"command {name}"
        if name != "train":
            import_module(f"derand_torch.app.commands.{name}").add_arguments(
                parser := argparse.ArgumentParser()
            )
            for action in parser._actions[1:]:
                yield from (f"command {name} {flag}" for flag in action.option_strings or [action.dest])
    yield from (f"config {key}" for key in config_keys())
    yield from (f"config {group}={name}" for group in GROUPS for name in options(group) if name[0] != "_")


def test_names_signatures_flags_and_config_keys():
    assert pinned("python", "command", "config") - set(surface()) == set()


def test_no_function_gains_a_required_argument():
    released = {line.split()[1] for line in pinned("python")}
    added = (line.split() for line in set(surface()) - pinned("python") if line.startswith("python"))
    arguments = [words for words in added if words[1] in released and not words[2].startswith("var_")]
    assert [words for words in arguments if "=" not in words[3]] == []


def test_metric_and_column_names(derand, table, runs, project):
    assert derand("train", *table, "strategy=varbin", "out=run")[0] == 0
    found = {f"metric {name}" for name in runs()[0].data.metrics}
    for name in ("results", "splits", "frontier"):
        header = (project / "run" / f"{name}.csv").read_text().splitlines()[0].split(",")
        found |= {f"column {name}.csv {position} {column}" for position, column in enumerate(header)}
    assert pinned("metric", "column") - found == set()


def test_loading_imports_no_training_stack():
    folder = Path(__file__).with_name("format-1") / "models" / "varbin"
    check = (
        f"import sys, derand_torch as dr; dr.load({str(folder)!r})\n"
        "sys.exit(sorted({'lightning', 'hydra', 'mlflow'} & set(sys.modules)) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", check], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
