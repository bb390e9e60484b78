"""Problems small enough to solve by hand, trained through Lightning."""

import itertools

import pytest
import torch
from helpers import fit

import derand_torch as dr
from derand_torch.fitting.evaluation.results import best_ensemble
from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.members import Members
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import Labels
from derand_torch.solvers.ensemble import Ensemble, Pool
from derand_torch.solvers.proxy import AdamProxyLagrangian, ascend, stationary
from derand_torch.solvers.rows import Rows, count_members

pytestmark = pytest.mark.filterwarnings("ignore::derand_torch.DerandWarning")


def expected_decisions(ensemble, x):
    return ensemble.expected(votes(ensemble, x).double().transpose(0, 1))


def votes(ensemble, x):
    return ensemble.members(ensemble.members.project(Inputs((x,))))


@pytest.mark.parametrize(("solver", "steps"), [("lp", 150), ("proxy", 600), ("proxy_adam", 600)])
def test_each_solver_reaches_an_optimum_that_only_a_lottery_has(solver, steps):
    """Three equally common kinds of row are positive 90%, 30% and 10% of the time. Half must be accepted.

    A single classifier accepts 1/3 or 2/3. The best lottery takes the first kind and half of the second.
    """
    kind = torch.arange(300) % 3
    y = (torch.arange(300) // 3 < torch.tensor([90, 30, 10])[kind]).long()
    x, problem = torch.eye(3)[kind], dr.Problem(abs(dr.positive_rate() - 0.5) <= 0.01)
    lagrangian, _ = fit(dr.Linear(problem, x), (x, y, kind), steps=steps, lagrangian=dr.Lagrangian(solver))
    assert expected_decisions(lagrangian.ensemble, torch.eye(3)).tolist() == pytest.approx(
        [1, 0.47, 0], abs=1e-3
    )
    assert len(lagrangian.ensemble.weights) == 2


def test_the_proxy_multiplier_of_a_violated_constraint_grows():
    log_matrix = torch.zeros(3, 3).log_softmax(0)
    for _ in range(200):
        log_matrix = ascend(log_matrix, stationary(log_matrix.exp()), torch.tensor([0.5, -0.5]), 1.0)
    multipliers = stationary(log_matrix.exp())
    assert (log_matrix.exp() @ multipliers).tolist() == pytest.approx(multipliers.tolist(), abs=1e-5)
    assert multipliers[1] > 0.99
    assert multipliers.min() >= 0.99e-3 / 3


def test_the_papers_multipliers_start_on_the_objective_and_follow_pytorchs_adam():
    labels = Labels.of(torch.arange(100) % 2)
    compiled = CompiledProblem.of(dr.Problem(dr.positive_rate() <= 0.499), 1, labels)
    solver = AdamProxyLagrangian(compiled, labels, step_size=0.1)
    assert solver.multipliers.tolist() == pytest.approx([1, 0], abs=1e-3)

    log_matrix = solver.state_dict()["log_matrix"].clone()
    adam = torch.optim.Adam([log_matrix], lr=0.1, maximize=True)
    for _ in range(60):
        multipliers = torch.linalg.matrix_power(log_matrix.exp(), 1000)[:, 0]
        log_matrix.grad = torch.outer(torch.tensor([0, 0.001], dtype=torch.float64), multipliers)
        adam.step()
        log_matrix.copy_(log_matrix.log_softmax(0))
        solver.respond(compiled.table(labels.y[:, None], labels)[0])
        state = solver.state_dict()
        solver = AdamProxyLagrangian(compiled, labels, step_size=0.1)
        solver.load_state_dict(state)
    assert torch.allclose(state["log_matrix"], log_matrix)
    assert solver.multipliers[1] > 0.1  # for a violation of only 0.001


@pytest.mark.parametrize(("limit", "chosen"), [(0.45, 1), (0.1, 0)])
def test_a_search_prefers_what_met_the_constraints_in_training(limit, chosen):
    """The first accepts 50% of the training rows and the second 40%. Validation favours the first."""

    def rows_of(x):
        return Rows([Inputs((x[:, None],))], Labels.of((x > 0).long()))

    train, validation = rows_of(torch.arange(-4.5, 5)), rows_of(torch.tensor([0.5, *[-1.0] * 19]))
    compiled = CompiledProblem.of(dr.Problem(dr.positive_rate() <= limit), 1, train.labels)
    ensembles = []
    for threshold in (0.0, 1.0):
        layer = torch.nn.Linear(1, 1)
        layer.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.tensor([-threshold])})
        members = Members.of([layer], compiled.output, train.widest())
        pool = Pool.of(members, compiled.terms(count_members(members, compiled, train)))
        ensembles.append(Ensemble.of(pool, torch.ones(1)))
    assert best_ensemble(ensembles, compiled, validation) == chosen


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("gmean", lambda a: a.prod(-1) ** (1 / 3)),
        ("hmean", lambda a: 3 / (1 / a).sum(-1)),
        ("qmean", lambda a: 1 - ((1 - a) ** 2).mean(-1) ** 0.5),
        ("worst_class", lambda a: a.amin(-1)),
    ],
)
def test_frank_wolfe_matches_a_grid_search_over_lotteries(name, formula):
    """Two kinds of row and three classes, so that any single classifier misses a class."""
    counts = torch.tensor([[120, 40, 5], [20, 30, 25]])
    kind = torch.arange(2).repeat_interleave(counts.sum(1))
    y = torch.cat([torch.arange(3).repeat_interleave(row) for row in counts])
    shares = (counts / counts.sum(0)).double()
    steps = [(a, b, 30 - a - b) for a in range(31) for b in range(31 - a)]
    lotteries = torch.tensor(list(itertools.product(steps, repeat=2))) / 30
    best = formula((lotteries * shares).sum(1)).max().item()

    x = torch.eye(2)[kind]
    lagrangian, _ = fit(dr.Linear(dr.Problem(objective=f"{name}()"), x, 3, l2=0), (x, y, kind))
    ensemble = lagrangian.ensemble
    lottery = ensemble.expected(torch.eye(3)[votes(ensemble, torch.eye(2)).T].double())
    assert len(ensemble.weights) == 100
    assert formula((lottery * shares).sum(0)).item() == pytest.approx(best, abs=0.015)
