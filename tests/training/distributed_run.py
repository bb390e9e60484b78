"""Run as a script, trains in two processes. Each saves what it ended with in the folder given."""

import sys
from pathlib import Path

import torch
from helpers import people
from training.users import Scorer, chance, loader, reported, train

import derand_torch as dr

X, Y, GROUP = people(601)  # an odd number, so that the processes hold unequal shares
CASES = {"lp": {}, "proxy": {"solver": "proxy"}, "sampled": {"max_rows": 200}}


def run(case, devices, **settings):
    torch.manual_seed(0)
    lagrangian = dr.Lagrangian(every=3, **CASES[case])
    data = loader(X, Y, GROUP, batch_size=602 // devices)
    _, post = train(Scorer(), data, lagrangian=lagrangian, devices=devices, max_epochs=45, **settings)
    return {
        "multipliers": lagrangian.multipliers,
        "chance": chance(lagrangian.ensemble, X),
        "objective": reported(lagrangian).objective,
        "violation": reported(lagrangian).violation,
        "decisions": post.models["varbin"](X),
    }


def violation(rows):
    metric = dr.Violation(dr.Problem(dr.demographic_parity(0)))
    if rows.any():
        metric.update(X[rows, 0], Y[rows], GROUP[rows])
    return metric.compute().item()


if __name__ == "__main__":
    results = {case: run(case, 2, strategy="ddp") for case in CASES}
    rank = torch.distributed.get_rank()
    results["metrics"] = [violation(rank == GROUP), violation(torch.full((601,), rank == 0))]
    torch.save(results, Path(sys.argv[1]) / f"{rank}.pt")
    torch.distributed.barrier()
