"""Pins what programs may rely on. The product may offer more than surface.txt lists, but never less."""

import argparse
import inspect
import json
import subprocess
import sys
from functools import reduce
from importlib import import_module
from pathlib import Path

import pandas as pd
from helpers import fit, people
from lightning.pytorch.loggers import CSVLogger

import derand_torch as dr
from derand_torch.app.cli import COMMANDS
from derand_torch.app.settings.files import options
from derand_torch.app.settings.overrides import GROUPS, config_keys
from derand_torch.estimators.stable import StableModel
from derand_torch.guarantees.statement import Statement
from derand_torch.kernels.deterministic import Deterministic
from derand_torch.saving.model import Model

PINNED = Path(__file__).with_name("surface.txt").read_text(encoding="utf-8").splitlines()
METHODS = {
    dr.Problem: ["__call__"],
    dr.Derandomize: ["fit", "predictor"],
    dr.Strategy: ["fit", "member", "measure"],
    dr.Classifier: ["fit", "predict", "predict_score", "decision_function", "contributions"],
    dr.Objective: ["update", "compute"],
    dr.Violation: ["update", "compute"],
    Deterministic: ["forward", "explain", "predict_score"],
    Model: ["forward", "predict", "explain", "encode", "predict_score", "decide", "predict_proba", "score"],
    StableModel: ["predict", "probabilities"],
    Statement: ["to_json"],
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


def fields_in(node, path=""):
    """The paths of a JSON value's fields. Lists add nothing to a path."""
    if isinstance(node, list):
        for item in node:
            yield from fields_in(item, path)
    elif isinstance(node, dict) and not path.endswith("where"):  # its keys are the user's columns
        for name, value in node.items():
            yield f"{path}/{name}"
            yield from fields_in(value, f"{path}/{name}")


def outputs(derand, table, runs):
    assert derand("train", *table, "strategy=varbin", "out=run")[0] == 0
    pd.read_csv("loans.csv")[1:].to_csv("later.csv", index=False)
    model = "run/models/varbin"
    flags = ["--keep", "age", "--score", "--reasons", 2, "--explain"]
    assert derand("predict", model, "later.csv", *flags, "--out", "decisions.csv")[0] == 0
    assert derand("audit", model, "later.csv", "--by", "sex", "--out", "audit")[0] == 0
    yield from (f"metric {name}" for name in runs()[0].data.metrics)
    for file in [*Path("run").glob("*.csv"), *Path("audit").glob("*.csv"), Path("decisions.csv")]:
        yield from (f"column {file.name} {place} {name}" for place, name in enumerate(pd.read_csv(file)))
    certificate = json.loads(Path("run/certificate.json").read_text())
    yield from (f"field certificate.json {path}" for path in fields_in(certificate))


def test_metric_column_and_field_names(derand, table, runs):
    assert pinned("metric", "column", "field") - set(outputs(derand, table, runs)) == set()


def test_attributes_and_what_the_callbacks_log(tmp_path):
    x, y, group = people(400)
    problem = dr.Problem(dr.demographic_parity(0.2))
    logger = CSVLogger(tmp_path)
    lagrangian, post = fit(dr.Linear(problem, x), (x, y, group), steps=10, logger=logger)
    logger.save()
    logged = {f"logged {name}" for name in pd.read_csv(Path(logger.log_dir, "metrics.csv"))}
    assert pinned("logged") - logged == set()

    objects = {
        "Lagrangian": lagrangian,
        "Derandomize": post,
        "Strategy": dr.VarBin(),
        "Classifier": dr.Classifier(strategy=dr.Threshold(), smoothing=False).fit(x.numpy(), y.numpy()),
        "Model": dr.load(Path(__file__).with_name("format-1") / "models" / "varbin"),
        "Statement": dr.certify(post.models["varbin"], x, y, group, problem=problem),
    }
    paths = [line.split()[1].split(".") for line in pinned("attribute")]
    found = [reduce(getattr, path[1:-1], objects[path[0]]) for path in paths]
    assert [path for path, owner in zip(paths, found, strict=True) if not hasattr(owner, path[-1])] == []


def test_loading_imports_no_training_stack():
    folder = Path(__file__).with_name("format-1") / "models" / "varbin"
    check = (
        f"import sys, derand_torch as dr; dr.load({str(folder)!r})\n"
        "sys.exit(sorted({'lightning', 'hydra', 'mlflow'} & set(sys.modules)) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", check], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
