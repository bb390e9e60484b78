"""Run as a script on each of two nodes. Every process saves what it ended with in the working folder."""

import sys

import torch
from helpers import people
from torch.utils.data import WeightedRandomSampler
from training.users import Scorer, chance, loader, reported, train

import derand_torch as dr

X, Y, GROUP = people(601)  # an odd number, so that the processes hold unequal shares
CASES = {
    "lp": {},
    "proxy": {"solver": "proxy"},
    "sampled": {"max_rows": 200},
    "weighted sampler": {},
    "held out": {"constrain_on": "val"},
}


def run(case, num_nodes=1, devices=1, **settings):
    torch.manual_seed(0)
    lagrangian = dr.Lagrangian(every=2, **CASES[case])
    size = -(-601 // (num_nodes * devices))
    sampler = WeightedRandomSampler(1.0 + 2 * (Y == GROUP), 601) if case == "weighted sampler" else None
    data = [loader(X, Y, GROUP, batch_size=size, sampler=sampler)]
    if case == "held out":
        data.insert(0, loader(*people(601, seed=1), batch_size=size))
    settings |= {"num_nodes": num_nodes, "devices": devices, "max_epochs": 28}
    strategies = [dr.VarBin(), dr.Balanced(clusters=16, strict=True)]
    _, post = train(Scorer(), *data, lagrangian=lagrangian, strategies=strategies, **settings)
    return {
        "multipliers": torch.tensor([point["multiplier/0"] for point in lagrangian.history]),
        "chance": chance(lagrangian.ensemble, X),
        "objective": reported(lagrangian).objective,
        "violation": reported(lagrangian).violation,
        "models": {name: model.state_dict() for name, model in post.models.items()},
        "decisions": post.models["balanced"](X),
    }


def violation(rows):
    metric = dr.Violation(dr.Problem(dr.demographic_parity(0)))
    if rows.any():
        metric.update(X[rows, 0], Y[rows], GROUP[rows])
    return metric.compute().item()


if __name__ == "__main__":
    results = {case: run(case, 2, int(sys.argv[1]), strategy="ddp") for case in CASES}
    rank = torch.distributed.get_rank()
    results["metrics"] = [violation(rank == GROUP), violation(torch.full((601,), rank == 0))]
    torch.save(results, f"{rank}.pt")
    torch.distributed.barrier()
