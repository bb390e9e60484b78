"""How fast a fitted model decides. `python benchmark_deciding.py gpu` needs no peer, Hydra or MLflow."""

import argparse
import tempfile
import time
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from common import TREES, fit, fit_boosted, in_turn, mlp, population, setup_of, show, trainer
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler
from torch import Tensor, nn
from torch.nn import functional as F

import derand_torch as dr
from derand_torch.datasets import ADULT_CATEGORIES, ADULT_COLUMNS, EMBEDDED
from derand_torch.saving.model import Model
from derand_torch.training.loader import TensorBatches

ROWS = 1_000_000
CALLS = 200  # on one row, in each turn


def adult() -> tuple[pd.DataFrame, pd.Series]:
    """The raw rows as pandas reads them, and the labels."""
    frame = pd.read_csv(EMBEDDED / "adult.data.gz", names=ADULT_COLUMNS, skipinitialspace=True, na_values="?")
    return frame.drop(columns=["fnlwgt", "income"]), frame["income"]


def classifier(frame: pd.DataFrame, y: pd.Series) -> dr.Classifier:
    return dr.Classifier(constraints=[dr.equalized_odds(0.02)]).fit(frame, y, frame["sex"])


def boosted_run() -> Model:
    """What `derand train model=boosted +strategy=auto` saves."""
    setup = setup_of("model=boosted", "task=equalized_odds")
    return Model(fit_boosted(setup, dr.Auto())[1], setup.dataset.schema)


def linear_run() -> Model:
    """What `derand train +strategy=auto` saves."""
    setup = setup_of("task=equalized_odds")
    _, post = fit(setup.compiled.problem, setup.dataset.splits["train"], dr.Auto())
    return Model(post.models["auto"], setup.dataset.schema)


def a_million_of(x: Tensor) -> Tensor:
    return x[torch.randint(len(x), (ROWS,), generator=torch.Generator().manual_seed(0))]


def derandomized(members: list[nn.Module], strategy: Any) -> nn.Module:
    """An even ensemble of `members`, which take 100 features."""
    problem, weights = dr.Problem(dr.equalized_odds()), [1.0] * len(members)
    return dr.Derandomize(strategy).fit(members, weights, *population(10_000, 100), problem=problem)[
        strategy.name
    ]


def linear_members(count: int = 5) -> list[nn.Module]:
    """Untrained, so they disagree on most rows, which is the slowest case."""
    torch.manual_seed(0)
    return [nn.Linear(100, 1) for _ in range(count)]


def linear() -> None:
    from fairlearn.reductions import EqualizedOdds, ExponentiatedGradient

    x, y, group = population(ROWS, 100)
    weight = torch.randn(100, 5)
    strategies = {
        "varbin": dr.VarBin(),
        "balanced": dr.Balanced(),
        "hashing": dr.Hashing(),
        "balanced, kmeans": dr.Balanced(clustering="kmeans"),
    }
    trained = dr.Derandomize(dr.Hashing())
    batch = x[:10_000], y[:10_000], group[:10_000]
    runner = trainer(dr.Lagrangian(), trained, max_steps=150)
    runner.fit(
        dr.Linear(dr.Problem(dr.equalized_odds()), batch[0]), TensorBatches(runner, batch, None, 150, 0)
    )
    hashing = trained.models["hashing"]
    in_turn(
        "A million rows, five linear members",
        {
            "a float32 product, x @ weight": lambda: x @ weight,
            "the same with the weights stored as nn.Linear does": partial(F.linear, x, weight.T.contiguous()),
            **{name: partial(derandomized(linear_members(), each), x) for name, each in strategies.items()},
            f"hashing, with {len(hashing.members)} trained members instead": partial(hashing, x),
        },
    )

    mitigator = ExponentiatedGradient(LogisticRegression(), EqualizedOdds(difference_bound=0.01))
    mitigator.fit(x[:10_000].numpy(), y[:10_000].numpy(), sensitive_features=group[:10_000].numpy())
    members = int((mitigator.weights_ > 0).sum())
    in_turn(
        f"A million rows, {members} linear members, as many as Fairlearn's fit has",
        {
            "Fairlearn's predict": lambda: mitigator.predict(x.numpy()),
            "varbin": partial(derandomized(linear_members(members), dr.VarBin()), x),
        },
    )


def networks() -> None:
    x = population(ROWS, 100)[0]

    def scoring(member: nn.Module) -> Callable[[], Tensor]:
        member.double().requires_grad_(False)
        return lambda: torch.cat([member(block.double()) for block in x.split(2048)])

    torch.manual_seed(0)
    for hidden in (64, 256):
        in_turn(
            f"A million rows, five MLP members with {hidden} hidden units",
            {
                "one member in float64": scoring(mlp(hidden)),
                "varbin": partial(derandomized([mlp(hidden) for _ in range(5)], dr.VarBin()), x),
            },
        )


def boosted() -> None:
    """LightGBM reads each category as one column of codes, which is its fastest form."""
    from lightgbm import LGBMClassifier

    frame, y = adult()
    for door, model in {
        "dr.Classifier": classifier(frame, y)._as_model(),
        "model=boosted": boosted_run(),
    }.items():
        x = model.encode(frame)[0]
        columns = model.module.members.bank.scorer.forest.columns
        codes = columns(x)
        categories = list(range(len(columns.numbers), len(columns)))
        plain = LGBMClassifier(**TREES, categorical_column=categories).fit(codes.numpy(), y).booster_
        contenders = {
            "LightGBM's predict": partial(
                plain.predict, a_million_of(codes).numpy(), num_threads=torch.get_num_threads()
            ),
            "auto": partial(model, a_million_of(x)),
        }
        in_turn(f"A million Adult rows, boosted by {door}, from encoded columns", contenders, turns=2)


def distilled() -> None:
    """LightGBM runs the very same trees, from our export."""
    from lightgbm import Booster

    frame, y = adult()
    frame = frame.astype(dict.fromkeys(ADULT_CATEGORIES, "category"))
    model = dr.Classifier(constraints=[dr.equalized_odds(0.02)], strategy=dr.Distill())
    model.fit(frame.drop(columns="sex"), y, frame["sex"])
    with tempfile.TemporaryDirectory() as folder:
        dr.export_lightgbm(model, path := Path(folder, "model.txt"))
        booster = Booster(model_file=path)
    for count, calls in ((ROWS // 4, 1), (1, CALLS)):
        rows = frame.drop(columns="sex").sample(count, replace=True, random_state=0)
        theirs = partial(booster.predict, raw_score=True, num_threads=torch.get_num_threads())
        assert np.array_equal(theirs(rows) > 0, model.decision_function(rows) > 0)
        contenders = {"LightGBM's predict": theirs, "distill": model.predict}
        in_turn(
            f"{calls} frames of {count:,} raw Adult rows, {booster.num_trees()} trees",
            {name: partial(repeated, predict, rows, calls) for name, predict in contenders.items()},
            turns=2,
        )


def repeated(predict: Callable[[Any], Any], rows: Any, calls: int) -> None:
    for _ in range(calls):
        predict(rows)


def one_row() -> None:
    from lightgbm import LGBMClassifier

    frame, y = adult()
    rows = [frame.iloc[[row]] for row in range(CALLS)]

    def each_row(model: Any) -> Callable[[], Any]:
        return lambda: [model.predict(row) for row in rows]

    one_hot = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ADULT_CATEGORIES), remainder=StandardScaler()
    )
    in_turn(
        f"{CALLS} frames of one raw Adult row, linear",
        {
            "a pipeline with LogisticRegression": each_row(
                make_pipeline(one_hot, LogisticRegression()).fit(frame, y)
            ),
            "auto": each_row(linear_run()),
        },
    )
    encoder = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan)
    codes = make_column_transformer((encoder, ADULT_CATEGORIES), remainder="passthrough")
    estimator = classifier(frame, y)
    booster = LGBMClassifier(**TREES, categorical_column=list(range(len(ADULT_CATEGORIES))))
    in_turn(
        f"{CALLS} frames of one raw Adult row, boosted",
        {
            "a pipeline with LightGBM": each_row(make_pipeline(codes, booster).fit(frame, y)),
            "auto, by model=boosted": each_row(boosted_run()),
            "auto, by dr.Classifier, as a saved model": each_row(estimator._as_model()),
            "dr.Classifier's own predict": each_row(estimator),
        },
    )


def wall_milliseconds(work: Callable[[], Any], repeats: int) -> float:
    """The least of `repeats` calls after a first one, each until the GPU has finished."""
    times = []
    for _ in range(1 + repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1000 * min(times[1:])


def gpu() -> None:
    frame, y = adult()
    trees = classifier(frame, y)._as_model()
    x = population(ROWS, 100)[0]
    product = nn.Linear(100, 5, bias=False).requires_grad_(False)
    cases = {
        "a float32 product, x @ weight": (product, x),
        "linear, hashing": (derandomized(linear_members(), dr.Hashing()), x),
        "linear, varbin": (derandomized(linear_members(), dr.VarBin()), x),
        "Adult, boosted, auto": (trees, a_million_of(trees.encode(frame)[0])),
    }
    found = []
    for name, (model, rows) in cases.items():
        on_cpu, on_gpu = partial(model, rows), partial(deepcopy(model).cuda(), rows.cuda())
        is_alike = "" if model is product else torch.equal(on_gpu().cpu(), on_cpu())
        found.append((name, wall_milliseconds(on_gpu, 10), wall_milliseconds(on_cpu, 2), is_alike))
    header = ["what", "GPU, ms", f"CPU with {torch.get_num_threads()} threads, ms", "same decisions"]
    show(f"A million rows on {torch.cuda.get_device_name()}, in wall time", header, found)


def run() -> None:
    for section in (linear, networks, boosted, distilled, one_row):
        section()
    if torch.cuda.is_available():
        gpu()


if __name__ == "__main__":
    sections = {each.__name__: each for each in (run, linear, networks, boosted, distilled, one_row, gpu)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", nargs="?", choices=sections, default="run")
    sections[parser.parse_args().section]()
