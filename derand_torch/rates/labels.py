"""What is known about rows besides the model's inputs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from derand_torch.errors import DerandError
from derand_torch.kernels.output import Output

GROUP = "group"
# Columns of our own, under names that no user's column has.
HAS_LABEL = "has a label"  # marks the rows whose label is known, where some are not
TIMES = "stands for rows"  # how many equal, independent rows each one is, after a GROUP BY
_PROBABILITIES = "probability of each group"
_A_WEIGHT = "Give every row a finite weight of 0 or more."


@dataclass(frozen=True)
class Labels:
    """Each tensor has one entry per row. `weight` is how much a row counts; None is 1 for all.

    Where the group is known only by its `group_probabilities` `[rows, groups]`, rates count those, and the
    column `GROUP` holds the likeliest one.
    """

    y: Tensor
    attributes: dict[str, Tensor] = field(default_factory=dict)
    key: Tensor | None = None
    weight: Tensor | None = None
    group_probabilities: Tensor | None = None

    @staticmethod
    def probable(y: Any, probabilities: Tensor, columns: Mapping[str, Any]) -> "Labels":
        return Labels.of(y, {**columns, _PROBABILITIES: probabilities})

    @staticmethod
    def of(y: Any, group: Any = None, key: Any = None, sample_weight: Any = None, **columns: Any) -> "Labels":
        """`group` may be a dict of columns, such as those of `as_columns`."""
        if group is not None:
            columns |= group if isinstance(group, Mapping) else {"group": group}
        weight = columns.pop("sample_weight", sample_weight)
        y = _column("y", y, None)
        if (probabilities := columns.pop(_PROBABILITIES, None)) is not None:
            top, likeliest = probabilities.max(1)
            columns[GROUP] = likeliest.where(top > 0, -1)
        attributes = {name: _column(name, values, y) for name, values in sorted(columns.items())}
        if key is not None and (key := _column("key", key, y)).is_floating_point():
            raise DerandError("key must be integers, since floats round large ids. Pass key.long().")
        return Labels(y, attributes, key, None if weight is None else _weights(weight, y), probabilities)

    @staticmethod
    def join(parts: Sequence["Labels"]) -> "Labels":
        def column(name: str) -> Any:
            return None if getattr(parts[0], name) is None else torch.cat([getattr(p, name) for p in parts])

        attributes = {name: torch.cat([p.attributes[name] for p in parts]) for name in parts[0].attributes}
        return Labels(column("y"), attributes, column("key"), column("weight"), column("group_probabilities"))

    def as_columns(self) -> dict[str, Tensor]:
        """All but the label and the key, as one argument for a batch to carry."""
        further = {"sample_weight": self.weight, _PROBABILITIES: self.group_probabilities}
        return self.attributes | {name: tensor for name, tensor in further.items() if tensor is not None}

    def map(self, fn: Callable[[Tensor], Tensor]) -> "Labels":
        optional = (self.key, self.weight, self.group_probabilities)
        attributes = {name: fn(v) for name, v in self.attributes.items()}
        return Labels(fn(self.y), attributes, *(None if each is None else fn(each) for each in optional))

    def __getitem__(self, rows: Tensor | slice) -> "Labels":
        if isinstance(rows, Tensor) and rows.dtype == torch.bool:  # read once, and not for each column
            places = rows.nonzero()[:, 0].to(self.y.device)
            return self.map(lambda tensor: tensor.index_select(0, places))
        return self.map(lambda tensor: tensor[rows])

    def sort_keys(self) -> list[Tensor]:
        """For `np.lexsort`: by label, then by each other column, and then by weight."""
        probabilities = () if self.group_probabilities is None else self.group_probabilities.T
        columns = (self.key, self.weight, *probabilities, *self.attributes.values(), self.y)
        return [column.cpu() for column in columns if column is not None]

    @property
    def times(self) -> Tensor:
        return self.attributes.get(TIMES, torch.ones_like(self.y, dtype=torch.long))

    def count(self, marked: Tensor | slice = slice(None)) -> int:
        """How many rows those that are `marked` stand for."""
        return int(self.times[marked].sum())

    def counts_by(self, codes: Tensor) -> dict[int, int]:
        """How many rows have each of the `codes` that occur."""
        distinct, places = codes.unique(return_inverse=True)
        rows = torch.zeros_like(distinct).index_add_(0, places, self.times)
        return dict(zip(distinct.tolist(), rows.tolist(), strict=True))

    def __len__(self) -> int:
        return len(self.y)


def _weights(values: Any, like: Tensor) -> Tensor:
    if not isinstance(values, Tensor):
        try:
            values = torch.tensor(
                values.tolist() if hasattr(values, "tolist") else values, dtype=torch.float64
            )
        except (TypeError, ValueError, RuntimeError):
            cells = list(values) if isinstance(values, Iterable) else [values]
            row = next((row for row, cell in enumerate(cells) if not isinstance(cell, Real)), 0)
            raise DerandError(f"sample_weight is {cells[row]!r} in row {row}. {_A_WEIGHT}") from None
    return _column("sample_weight", values, like).detach().double()


def _column(name: str, values: Any, like: Tensor | None) -> Tensor:
    if not isinstance(values, Tensor):
        try:
            values = torch.tensor(values.tolist() if hasattr(values, "tolist") else values)
        except (TypeError, ValueError, RuntimeError):
            names = f", and give their names as Problem(levels={{{name!r}: [...]}})"
            hint = "" if name in ("y", "key") else names
            raise DerandError(
                f"{name} must be numbers, one per row. Number its values from 0{hint}."
            ) from None
    rows = values.shape[:1].numel() if like is None else len(like)
    if values.numel() != rows:
        raise DerandError(
            f"{name} has shape {list(values.shape)}, but needs one value for each of {rows} rows. "
            "Pass class indices rather than one-hot rows, and several columns by name."
        )
    values = values if values.ndim == 1 else values.reshape(-1)
    return values if like is None or values.device == like.device else values.to(like.device)


def score_matrix(scores: Any, rows: int) -> Tensor:
    """Scores as `[rows, width]`. A batch of one row may have had its first axis squeezed away."""
    if not isinstance(scores, Tensor):
        raise DerandError(f"The scores must be one tensor, not a {type(scores).__name__}. Pick it out.")
    if not scores.numel() or not (scores.shape[:1] == (rows,) or (rows == 1 and scores.ndim < 2)):
        raise DerandError(f"The scores have shape {list(scores.shape)}, but y has {rows} rows.")
    return scores if scores.ndim == 2 else scores.reshape(rows, -1)


def check_weights(labels: Labels) -> None:
    weight = labels.weight
    if weight is not None and len(wrong := (~weight.isfinite() | (weight < 0)).nonzero()):
        row = int(wrong[0])
        raise DerandError(f"sample_weight is {weight[row]:g} in row {row} (counted from 0). {_A_WEIGHT}")


def check_labels(labels: Labels, output: Output, references: Sequence[str]) -> None:
    """Refuse values that counting would misread."""
    if not labels.y.isfinite().all():
        raise DerandError("y holds NaN or infinite values. Remove those rows.")
    check_weights(labels)
    for name, values in labels.attributes.items():
        if values.is_floating_point() and not (values.frac() == 0).all():
            raise DerandError(f"{name} must hold whole numbers. Number its values from 0.")
    if output.kind == "regression":
        return
    for name, values in [("y", labels.y), *((n, labels.attributes.get(n, labels.y)) for n in references)]:
        values = values.double()
        if len(wrong := values[(values != values.round()) | (values < 0) | (values >= output.classes)]):
            raise DerandError(
                f"{name} holds {wrong[0].item():g}, but the scores stand for classes 0 to "
                f"{output.classes - 1}. Number the classes from 0, or for regression set "
                "objective=dr.squared_error()."
            )
