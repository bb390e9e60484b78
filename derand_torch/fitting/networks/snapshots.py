"""Takes snapshots of the network, bounds their memory, and ends with the pool of candidate members."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from derand_torch.errors import DerandError
from derand_torch.fitting.networks import distributed
from derand_torch.fitting.networks.freezing import members_of
from derand_torch.fitting.networks.network import Network
from derand_torch.kernels.linear_bank import LinearBank, Zero
from derand_torch.kernels.members import Members
from derand_torch.kernels.network_bank import NetworkBank
from derand_torch.kernels.plain import State, plain_state
from derand_torch.solvers.base import CONSTANT, Snapshots, Solver
from derand_torch.solvers.ensemble import Pool
from derand_torch.solvers.rows import Batch, Rows, count_members

_SNAPSHOT_BYTES = 2**28
_SCORE_BYTES = 2**28
_FEWEST_SNAPSHOTS = 4
_MOST_SNAPSHOTS = 512
_RECOUNTS = 3


class Candidates:
    """`rows` are those in memory. Where they are a sample, `all_rows` reads this process's share again."""

    def __init__(
        self,
        network: Network,
        solver: Solver,
        rows: Rows,
        all_rows: Callable[[], Iterable[Batch]],
        most: int | None,
    ) -> None:
        self.network = network
        self.solver = solver
        self.rows = rows
        self.all_rows = all_rows
        self.compiled = solver.compiled
        self.snapshots = solver.start()
        self.rescoring = network.rescoring(rows)
        self._most = most
        self._scores: dict[int, Tensor] = {}  # on `rows`, by the step of each snapshot

    def keep_thawed(self) -> None:
        """Where training has begun to change a frozen tensor, earlier snapshots get what it was."""
        if thawed := self.network.thaw():
            self.snapshots.networks = {step: thawed | own for step, own in self.snapshots.networks.items()}
            self.rescoring = self.network.rescoring(self.rows)

    def restore(self, snapshots: Snapshots) -> None:
        """What the snapshots lack was frozen, and so is as the checkpoint's module has it."""
        states = {step: plain_state(state) for step, state in snapshots.networks.items()}
        self.network.frozen.difference_update(*states.values())
        latest = self.network.state()
        snapshots.networks = {step: latest | state for step, state in states.items()}
        self.snapshots = snapshots
        self.rescoring = self.network.rescoring(self.rows)

    def take(self, step: int, averaged: nn.Module | None) -> Tensor:
        """Show the network as it is now, or its `averaged` weights, to the solver, and return its terms."""
        self.keep_thawed()
        if step in self.snapshots.networks:
            self.snapshots.keep(self.snapshots.networks.keys() - {step})
        # Batch statistics differ between processes.
        return self._add(step, distributed.first(self.network.state(averaged)))

    def prune_alike(self) -> None:
        """Give every snapshot the latest masks, so that whichever ships is as sparse as was asked."""
        self.keep_thawed()
        self.network.note_masks()
        masks = {name: mask for name, mask in self.network.masks.items() if name not in self.network.frozen}
        states = self.snapshots.networks
        if any(state[name][~mask].any() for state in states.values() for name, mask in masks.items()):
            self.snapshots = self.solver.start()
            for step, state in states.items():
                self._add(step, state | {name: state[name] * mask for name, mask in masks.items()})

    def pool(self, recount_all: bool) -> Pool:
        """Freeze the members, and count their decisions again: on all rows, as they will be made from now on.

        That may cost a pass for each network, so only those that the best mixture needs are counted.
        The others keep the terms that they had during training.
        """
        members = self._members()
        terms = self.snapshots.terms.clone()
        source = members.source.cpu()
        trained = self.snapshots.source != CONSTANT
        counted = torch.zeros_like(trained)

        def recount(wanted: Tensor) -> None:
            if (wanted := torch.isin(source, source[wanted]) & ~counted).any():
                terms[wanted] = self._count(members.subset(wanted.nonzero()[:, 0]))
                counted[wanted] = True

        if not recount_all and not isinstance(members.bank, LinearBank):
            for _ in range(_RECOUNTS):
                used = self.solver.weigh(terms) > 0
                if counted[used].all():
                    return Pool(members, terms, trained)
                recount(used | ~trained)
            # On a sample, some uncounted member always looks better than it is.
            mixed = self.solver.weigh(terms[counted]) @ terms[counted]
            if self.compiled.violation(mixed) <= 0 and trained[counted].any():
                return Pool(members.subset(counted.nonzero()[:, 0]), terms[counted], trained[counted])
        recount(~counted)
        return Pool(members, terms, trained)

    def _add(self, step: int, state: State) -> Tensor:
        self.network.load(state)
        solver = self.solver
        snapshots = self.snapshots
        scores = self.rescoring.scores()
        if not scores.isfinite().all():
            raise DerandError(
                f"Training diverged: by step {step} the scores are not finite. "
                "Lower the learning rate, and check that the inputs are finite and scaled."
            )
        snapshots.networks[step] = state
        solver.observe(step, scores, snapshots)
        if distributed.several():  # unlike hardware may round a score differently
            solver.load_state_dict(distributed.first(solver.state_dict()))
            snapshots.offsets, snapshots.terms = distributed.first((snapshots.offsets, snapshots.terms))
        terms = snapshots.terms[snapshots.source == step][0]
        fitting = _SNAPSHOT_BYTES // max(1, sum(value.nbytes for value in state.values()))
        most = self._most or min(_MOST_SNAPSHOTS, max(_FEWEST_SNAPSHOTS, fitting))
        if len(snapshots.networks) > most:
            self._drop_unused(most)
        self._remember(step, scores)
        return terms

    def _drop_unused(self, most: int) -> None:
        """Keep what the best mixture needs and the latest of the rest, with room for more to come."""
        snapshots = self.snapshots
        used = set(snapshots.source[self.solver.weigh(snapshots.terms) > 0].tolist()) - {CONSTANT}
        spare = [step for step in snapshots.networks if step not in used]
        snapshots.keep(used | set(spare[-max(1, most * 3 // 4 - len(used)) :]))

    def _remember(self, step: int, scores: Tensor) -> None:
        """A network that will stay in float32 need not see these rows again."""
        if self.network.is_large or self.network.frozen:
            kept = [earlier for earlier in self._scores if earlier in self.snapshots.networks]
            room = _SCORE_BYTES // scores.nbytes
            self._scores = {earlier: self._scores[earlier] for earlier in kept[::-1][:room][::-1]}
            self._scores[step] = scores

    def _members(self) -> Members:
        snapshots = self.snapshots
        network = self.network
        output = self.compiled.output
        steps, source = snapshots.source.unique(return_inverse=True)
        networks = [
            Zero(output.width) if step == CONSTANT else network.with_state(snapshots.networks[step])
            for step in steps.tolist()
        ]
        members = members_of(
            networks, network.frozen, network.usage, output, self.rows, source, snapshots.offsets
        )
        if isinstance(members.bank, NetworkBank) and not members.bank.float64:
            zeros = torch.zeros(len(self.rows), output.width, device=self.rows.labels.y.device)
            scores = self._scores | {CONSTANT: zeros}
            names = dict(zip(steps.tolist(), members.bank.names, strict=True))
            self.rows = self.rows.knowing({names[step]: scores[step] for step in names.keys() & scores})
        return members

    def _count(self, members: Members) -> Tensor:
        if not self.rows.is_sample:
            return self.compiled.terms(distributed.first(count_members(members, self.compiled, self.rows)))
        table = count_members(members, self.compiled, self.all_rows())
        return self.compiled.terms(distributed.total(table.to(self.rows.labels.y.device)).cpu())
