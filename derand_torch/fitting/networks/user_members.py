"""An ensemble of networks that the user trained and weighed."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from derand_torch.errors import DerandError
from derand_torch.fitting.networks.freezing import members_of
from derand_torch.fitting.networks.locating import Usage, check_by_row, check_raw
from derand_torch.fitting.networks.sharing import frozen_in_all
from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.output import Output
from derand_torch.kernels.plain import plain_copy
from derand_torch.rates.labels import score_matrix
from derand_torch.rates.problem import Problem, output_of
from derand_torch.solvers.ensemble import Ensemble
from derand_torch.solvers.rows import Rows


def given_ensemble(
    networks: Sequence[nn.Module], weights: Sequence[float] | Tensor, output: Output, rows: Rows
) -> Ensemble:
    weights = torch.as_tensor(weights, dtype=torch.float64, device="cpu")
    used = weights.nonzero()[:, 0]
    copies = [plain_copy(networks[index]) for index in used.tolist()]
    members = members_of(copies, frozen_in_all(copies), Usage(), output, rows)
    return Ensemble(members, weights[used] / weights.sum())


def check_weights(weights: Sequence[float] | Tensor, members: int) -> None:
    weights = torch.as_tensor(weights, dtype=torch.float64, device="cpu")
    if weights.shape != (members,) or not (weights >= 0).all() or not 0 < weights.sum() < torch.inf:
        raise DerandError(f"Give one weight of zero or more for each of the {members} members, not all zero.")


def width_of(networks: Sequence[nn.Module], inputs: Inputs, problem: Problem) -> int:
    """The number of scores a row, on which the networks must agree."""
    probe = inputs[:8].map(lambda x: x.float() if x.is_floating_point() else x)
    widths = set()
    for network in networks:
        if not isinstance(network, nn.Module):
            raise DerandError("Members must be nn.Modules. For other models, use dr.from_probabilities.")
        score = partial(_scores, plain_copy(network).to(probe.tensors()[0].device).float().eval())
        with torch.no_grad():
            width = score(probe).shape[1]
            check_raw(partial(score, probe), output_of(problem, width))
            check_by_row(score, probe)
        widths.add(width)
    if len(widths) > 1:
        raise DerandError(f"The members give {sorted(widths)} scores a row. All must give the same number.")
    return widths.pop()


def _scores(network: nn.Module, inputs: Inputs) -> Tensor:
    """On a copy of the inputs, which a network may change in place."""
    return score_matrix(network(*inputs.map(Tensor.clone).args), inputs.rows)
