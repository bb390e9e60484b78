"""Boosted scores under constrained heads, and the smoothing of small groups."""

import re
import subprocess
import sys
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import people
from scipy.optimize import linprog

import derand_torch as dr
from derand_torch.export.graphs import export_onnx
from derand_torch.fitting import pipeline
from derand_torch.fitting.boosted.estimate import missed_out_of_fold
from derand_torch.fitting.boosted.heads import fit_heads
from derand_torch.fitting.boosted.probabilities import Cells, ScorerRecipe
from derand_torch.fitting.boosted.smoothing import smoothed
from derand_torch.kernels.heads import ScoreColumn
from derand_torch.kernels.inputs import Inputs
from derand_torch.rates.labels import Labels
from derand_torch.saving.model import Model
from derand_torch.solvers.rows import Rows, count_members
from derand_torch.strategies.base import single


def rows_of(x, y, group):
    return Rows([Inputs((x,))], Labels.of(y, group))


def boosted(problem, x, y, group, outputs=1, smoothing=False, label=None):
    data = pipeline.prepare(problem, outputs, rows_of(x, y, group))
    pool, data, *_ = fit_heads(data, ScorerRecipe(label=label), smoothing=smoothing)
    return pipeline.weigh(pool, data), data


def figures(ensemble, data, rows):
    return data.compiled.figures(
        data.compiled.terms(ensemble.expected(count_members(ensemble.members, data.compiled, rows)))
    )


def test_the_heads_come_close_to_the_best_group_blind_classifier():
    """With twelve kinds of row, that is a linear program over each kind's probability of a yes."""
    random = np.random.default_rng(0)
    kind = random.integers(12, size=12_000)
    group = random.random(len(kind)) < random.random(12)[kind]
    y = random.random(len(kind)) < (0.7 * random.random(12)[kind] + 0.3 * group)
    share = {(g, t): np.bincount(kind[(group == g) & (y == t)], minlength=12) for g in (0, 1) for t in (0, 1)}
    gaps = [share[g, t] / share[g, t].sum() - share[1 - g, t] / share[1 - g, t].sum() for g, t in share]
    best = linprog(np.bincount(kind, 1 - 2.0 * y) / len(y), gaps, [0.01] * 4, bounds=(0, 1)).fun + y.mean()

    columns = torch.tensor(kind)[:, None].float(), torch.tensor(y), torch.tensor(group)
    found = figures(*boosted(dr.Problem(dr.equalized_odds(0.01)), *columns), rows_of(*columns))
    assert found.violation <= 0
    assert best - 1e-6 <= found.objective <= best + 0.002


def test_a_warning_says_when_only_the_flattered_rows_meet_a_constraint():
    """Out of fold, nobody of the second group is accepted."""
    ensemble, data = boosted(dr.Problem(dr.equal_opportunity(0.05)), *people(1500))

    def doubts(probabilities):
        unseen = Rows([Inputs((x,), scores=probabilities)], data.rows.labels)
        return list(
            missed_out_of_fold(replace(ensemble, pool=replace(ensemble.pool, unseen=unseen)), data.compiled)
        )

    x, group, probabilities = data.rows.x, data.rows.labels.attributes["group"], data.rows.blocks[0].scores
    refused = torch.where(
        group[:, None] == 1, probabilities[probabilities[:, 2:].sum(1).argmin()], probabilities
    )
    assert not doubts(probabilities)
    assert "gap(tpr()) <= 0.05 is exceeded by 0." in doubts(refused)[0]


@pytest.fixture(scope="module")
def three_classes():
    x, y, group = people(1500)
    y = y + (x[:, 2] > 0.5)
    ensemble, data = boosted(dr.Problem(dr.demographic_parity(0.03)), x, y, group, outputs=3)
    return pipeline.derandomize(ensemble, data, {"auto": dr.Auto()})["auto"], x, y, group


def test_every_class_meets_its_parity(three_classes):
    model, x, y, group = three_classes
    shares = pd.crosstab(model(x).numpy(), group.numpy(), normalize="columns")
    assert (shares[0] - shares[1]).abs().max() <= 0.03
    assert (model(x) == y).double().mean() > 0.6


def test_a_row_gets_one_answer_alone_loaded_without_the_booster_and_in_onnx(three_classes, tmp_path):
    model, x, *_ = three_classes
    expected = model(x)
    assert torch.equal(torch.cat([model(row[None]) for row in x[:50]]), expected[:50])
    assert export_onnx(Model(model), tmp_path / "model.onnx", [(x, None)]) > len(x)
    dr.save(model, tmp_path / "model")
    np.save(tmp_path / "x.npy", x.numpy())
    script = (
        "import sys, numpy, derand_torch as dr; print(*dr.load('model').predict(numpy.load('x.npy')))\n"
        "assert 'sklearn' not in sys.modules"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert list(map(int, printed.split())) == expected.tolist()
    assert '"format_version": 2' in (tmp_path / "model" / "model.json").read_text()


def test_a_score_trained_with_class_weights_serves_as_well_and_stays_the_unconstrained_model():
    x, y, group = people(4000)
    logit = 1.5 * x[:, 0] + 1.5 * x[:, 1] - 1
    errors = []
    for shift in (0, 2.5):
        scored = torch.cat([(logit + shift).sigmoid()[:, None], x], dim=1)
        ensemble, data = boosted(
            dr.Problem(dr.equalized_odds(0.02)), scored, y, group, label=ScoreColumn(0, 0.0, 1.0)
        )
        errors.append(figures(ensemble, data, rows_of(scored, y, group)).objective)
        assert torch.equal(single(ensemble.pool.members, 0)(scored), (logit + shift > 0).long())
    assert errors[1] == pytest.approx(errors[0], abs=0.004)


def test_a_booster_learns_the_weighted_chance_of_each_label():
    """Weighing the positives thrice triples their odds, whatever the many distinct values of a column."""
    random = np.random.default_rng(0)
    x = torch.tensor(random.normal(size=(6000, 1))).float()
    y = torch.tensor(random.random(6000)) < (2 * x[:, 0]).sigmoid()
    rows = Rows([Inputs((x,))], Labels.of(y, torch.arange(6000) % 2, sample_weight=1.0 + 2 * y))
    cells = Cells(pipeline.prepare(dr.Problem(), 1, rows).compiled, rows)
    found = ScorerRecipe().fit(cells).scorer.label_probabilities(x)[:, 1]
    weighted, unweighted = ((found - (2 * x[:, 0] + np.log(odds)).sigmoid()).abs().mean() for odds in (3, 1))
    assert weighted < unweighted / 3


def test_a_small_cells_rate_is_the_blend_of_its_count_and_its_probabilities():
    x, y, _ = people(3000)
    group = (torch.arange(3000) < 60).long()
    data = pipeline.prepare(dr.Problem(dr.equal_opportunity(0.02)), 1, rows_of(x, y, group))
    # Far too sure of the label, which must not matter: only the order of its probabilities does.
    of_label = torch.stack([-5 * x[:, 1], 5 * x[:, 1]], dim=1).double().sigmoid()
    of_group = torch.stack([-x[:, 1], x[:, 1]], dim=1).sigmoid()
    probabilities = (of_label[:, :, None] * of_group[:, None]).flatten(1)
    blended = smoothed(data.rows, data.compiled, probabilities, torch.tensor([2, 4, 3, 5]), below=150)
    accepted = blended.each(lambda inputs, _: inputs.args[0][:, 1] > 0).long()
    found = data.compiled.values(data.compiled.terms(data.compiled.table(accepted[:, None], blended.labels)))

    inside, decided = (y == 1) & (group == 1), (x[:, 1] > 0).double()
    own = inside.sum() / (inside.sum() + 150)
    expected = own * decided[inside].mean() + (1 - own) * np.average(decided, weights=y * of_group[:, 1])
    assert found[0, 2].item() == pytest.approx(expected.item(), abs=0.01)
    assert found[0, 1].item() == pytest.approx(decided[(y == 1) & (group == 0)].mean().item())


@pytest.mark.filterwarnings("ignore::derand_torch.DerandWarning")
def test_smoothing_spares_the_model_the_noise_of_groups_that_do_not_differ():
    errors = {False: [], True: []}
    new = rows_of(*people(20_000, seed=99, groups=1)[:2], torch.arange(20_000) % 4)
    for seed in range(3):
        x, y, _ = people(1000, seed, groups=1)
        group = (torch.arange(1000) // 25).clamp(max=3)
        for smoothing, own in errors.items():
            own.append(
                figures(
                    *boosted(dr.Problem(dr.equalized_odds(0.02)), x, y, group, smoothing=smoothing), new
                ).objective
            )
    assert np.mean(errors[True]) < np.mean(errors[False])


def test_a_small_group_is_named_with_a_slack_that_it_supports():
    x, y, _ = people(2000)
    group = (torch.arange(2000) < 70).long()

    def doubts(slack):
        with warnings.catch_warnings(record=True, action="always") as caught:
            problem = dr.Problem(dr.equal_opportunity(slack), levels={"group": ["many", "few"]})
            model = dr.from_scorer(
                lambda rows: rows[:, 1], x.numpy(), y, group, problem=problem, by_group=True
            )
        names = np.where(group, "few", "many")
        assert (model.predict(x.numpy(), group) == model.predict(x.numpy(), names)).all()
        return " ".join(str(each.message) for each in caught)

    message = doubts(0.02)
    assert f"{int(y[:70].sum())} positive rows with group='few'" in message
    assert not doubts(float(re.search(r"slack of about ([\d.]+\d)", message)[1]))


def test_a_boosted_run_keeps_the_test_rows_takes_a_score_and_is_cached(derand, table, monkeypatch):
    frame = pd.read_csv("loans.csv")
    frame["risk"] = 1 / (1 + np.exp(1 - 1.5 * frame.income - 1.5 * frame.savings))
    frame.to_csv("loans.csv", index=False)
    command = ["train", *table, "strategy=auto", "model=boosted", "model.score=risk", "task.smoothing=false"]
    assert derand(*command, "out=run")[0] == 0
    splits = pd.read_csv("run/splits.csv").split
    assert set(splits) == {"train", "test"}
    test = np.random.default_rng(0).permutation(1800) >= 1200  # as for every model
    assert ((splits == "test") == test).all()
    found = pd.read_csv("run/results.csv").set_index(["method", "split"])
    assert found.objective["unconstrained", "test"] == pytest.approx(
        ((frame.risk > 0.5) != (frame.repaid == "yes"))[test].mean()
    )
    assert found.violation["auto", "train"] <= 0
    assert "sex" not in dr.load("run/models/auto").schema.inputs

    with monkeypatch.context() as patch:
        patch.delattr(ScorerRecipe, "fit")
        assert derand(*command, "out=again")[0] == 0
    pd.testing.assert_frame_equal(pd.read_csv("again/results.csv"), pd.read_csv("run/results.csv"))
    assert "from 0 to 1" in derand(*command, "model.score=income")[2]


@pytest.mark.filterwarnings("ignore::derand_torch.DerandWarning")
def test_too_many_classes_and_groups_are_refused_before_any_boosting(derand, monkeypatch):
    monkeypatch.delattr(ScorerRecipe, "fit")
    row = np.arange(3600)
    frame = pd.DataFrame({"x": np.sin(row), "g": row % 60, "y": [f"v{each}" for each in row // 60 % 30]})
    frame.to_csv("wide.csv", index=False)
    cause = "30 classes and 60 groups make 1,800"
    with pytest.raises(dr.DerandError, match=cause):
        dr.Classifier(constraints=dr.equal_opportunity()).fit(frame[["x"]], frame.y, frame.g)
    command = "train dataset=table dataset.path=wide.csv dataset.target=y dataset.groups=[g]"
    for model in (["model=boosted"], ["model=linear", "task.smoothing=true"]):
        status, _, errors = derand(*command.split(), "task=equal_opportunity", *model)
        assert status and cause in " ".join(errors.split())
