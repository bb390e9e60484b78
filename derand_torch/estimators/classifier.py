"""The pipeline as a scikit-learn estimator."""

import warnings
from dataclasses import replace
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data
from torch import Tensor

from derand_torch.arguments import checked, optional
from derand_torch.conversion import user_estimator
from derand_torch.conversion.convert import convert
from derand_torch.conversion.preprocessing import Unconvertible
from derand_torch.encoding.frames import as_frame, typed_feature
from derand_torch.encoding.schema import Schema, one_hot_runs
from derand_torch.encoding.target import MAX_CLASSES
from derand_torch.errors import DerandError, DerandWarning
from derand_torch.estimators.deciding import Decided
from derand_torch.estimators.known import Known, positive_last
from derand_torch.estimators.labelling import named_columns
from derand_torch.estimators.numbering import require_labels
from derand_torch.estimators.outside import Elsewhere
from derand_torch.fitting import pipeline
from derand_torch.fitting.boosted.heads import fit_heads
from derand_torch.fitting.boosted.probabilities import ScorerRecipe
from derand_torch.guarantees.provenance import training_marks
from derand_torch.kernels.heads import CellProbabilities, Heads, LabelModel
from derand_torch.kernels.inputs import Inputs
from derand_torch.rates.expressions import Rate
from derand_torch.rates.problem import Constraints, Problem, columns_of
from derand_torch.saving.model import Model
from derand_torch.saving.reasons import ordinary_values
from derand_torch.solvers.rows import Rows
from derand_torch.strategies.auto import Auto
from derand_torch.strategies.base import Strategy


class Classifier(ClassifierMixin, BaseEstimator):
    """A deterministic classifier that meets rate constraints, and needs no group to decide.

    It estimates each row's group from its features, which some laws treat as using the group.

    Args:
        estimator: The model of the label: any scikit-learn classifier, or by default boosted trees.
            A `FrozenEstimator` is used as it is, and of any other a copy is fitted.
        constraints: Comparisons of rates, presets, or the text form of either.
        objective: The rate to optimise; by default the error.
        random_state: Seeds the folds, the trees, the default strategy and an `estimator` without a seed.
        strategy: How the ensemble is made deterministic; by default `Auto`.
        confidence: Tightens the constraints so that they hold on new rows with about this probability.
        smoothing: Whether a small group's rates are blended with those that the model predicts for it.
        positive: The positive one of two labels; by default the greater.

    Attributes:
        classes_: The labels. Of two, the second is the positive one.
        estimator_: The fitted `estimator`, or None.
    """

    __metadata_request__fit: ClassVar[dict[str, Any]] = {"sensitive_features": True}

    def __init__(
        self,
        estimator: Any = None,
        constraints: Constraints = (),
        objective: Rate | str | None = None,
        random_state: Any = 0,
        *,
        strategy: Strategy | None = None,
        confidence: float | None = None,
        smoothing: bool = True,
        positive: Any = None,
    ) -> None:
        self.estimator = estimator
        self.constraints = constraints
        self.objective = objective
        self.random_state = random_state
        self.strategy = strategy
        self.confidence = confidence
        self.smoothing = smoothing
        self.positive = positive

    def fit(self, X: Any, y: Any, sensitive_features: Any = None, sample_weight: Any = None) -> Self:
        """Fit the probabilities of each label and group, and the decisions on them.

        Args:
            sensitive_features: Each row's group; or a DataFrame or dict of columns, which rates may name
                and whose intersection is the group.
            sample_weight: How much each row counts, in the models and in every rate.
        """
        seed = self._seed()
        strategy = Auto(seed=seed) if self.strategy is None else self.strategy
        if not isinstance(strategy, Strategy):
            raise DerandError(f"{strategy!r} is not a strategy. Pass one such as dr.VarBin().")
        confidence = optional("confidence", self.confidence)
        frame = self._frame(X, reset=True)
        target = str(getattr(y, "name", None) or "y")
        y = _label_column(y, len(frame))
        classes = positive_last(self._classes(y), self.positive)
        known = self._known(y, classes, sensitive_features, sample_weight)
        _warn_if_read(known, frame)
        schema = known.schema(target, classes)

        own, of_label = self._own_model(X, classes, known, schema, seed)
        label: LabelModel | None = None
        refusal = None
        if own is not None:
            try:
                converted = convert(own, X, schema)
                schema.features = converted.features
                label = converted.kernel
            except Unconvertible as reason:
                refusal = str(reason)
                label = Elsewhere(len(classes))
        schema.features = schema.features or [typed_feature(column) for _, column in frame.items()]

        x = torch.from_numpy(schema.feature_matrix(frame)[0])
        rows = Rows([Inputs((x,))], known.labels)
        data = pipeline.prepare(known.problem, 1 if len(classes) == 2 else len(classes), rows)
        recipe = ScorerRecipe(one_hot_runs(schema), label, seed % 2**32)
        pool, data, _ = fit_heads(data, recipe, smoothing=self.smoothing, of_label=of_label)
        ensemble = pipeline.weigh(pool, data, confidence)
        (module,) = pipeline.derandomize(ensemble, data, {strategy.name: strategy}).values()
        module.origin = {**module.origin, **training_marks({"train": x})}
        if not refusal:  # for the saved model's reasons
            module.origin = {**module.origin, "ordinary": ordinary_values(module, schema, x)}

        self.classes_ = np.array(classes, object if y.dtype == object else None)
        self.estimator_ = own and own.estimator
        self._problem = known.problem
        self._group_columns = known.sources.get("group", [])
        self._model = Model(module, schema, known.problem, strategy.name)
        self._outside = own if refusal else None
        self._refusal = refusal
        return self

    def predict(self, X: Any) -> np.ndarray:
        """One decision a row: the same alone, in any batch and in any order."""
        decisions = self._decisions(X, self._encode(X))
        return self.classes_[decisions.numpy()]

    def predict_score(self, X: Any) -> np.ndarray:
        """The label model's estimate that the label is positive, or with more classes `[rows, classes]`.

        The constraints have no part in it, so the decisions are not a threshold on it.
        """
        x = self._encode(X)
        probabilities = (
            self._outside.probabilities(X) if self._outside else self._scorer.label_probabilities(x).numpy()
        )
        return probabilities[:, 1] if len(self.classes_) == 2 else probabilities

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "classes_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        tags.input_tags.string = True
        return tags

    def _as_model(self) -> Model:
        """The `nn.Module` that `dr.save` writes and `dr.load` returns, with its input encoding."""
        check_is_fitted(self)
        if self._refusal:
            raise DerandError(
                f"This Classifier cannot be saved or run without its estimator, because {self._refusal}. "
                "Use estimator=None, a linear model, or the boosted trees of scikit-learn, LightGBM or "
                "XGBoost; or keep it with pickle."
            )
        return self._model

    def _decided(self, X: Any, group: Any, key: Any, problem: Problem) -> Decided:
        """For `certify`."""
        x = self._encode(X)
        module = self._model.module
        return Decided(
            self._decisions(X, x),
            module.members.output,
            self.classes_.tolist(),
            group_columns=self._group_columns,
            features=x,
            origin=module.origin,
        )

    def _decisions(self, X: Any, x: Tensor) -> Tensor:
        """The class indices of the rows `X`, whose features are `x`."""
        scores = None
        if self._outside:
            _, of_group = self._scorer.factors(x)
            scores = self._scorer.joined(torch.from_numpy(self._outside.probabilities(X)), of_group)
        return self._model.module.decisions(Inputs((x,), scores=scores), None)

    @property
    def _scorer(self) -> CellProbabilities:
        bank = self._model.module.members.bank
        assert isinstance(bank, Heads)
        return bank.scorer

    def _seed(self) -> int:
        if isinstance(self.random_state, Integral):
            return checked("seed", self.random_state)
        return int(check_random_state(self.random_state).randint(2**31))

    def _frame(self, X: Any, reset: bool) -> pd.DataFrame:
        if not isinstance(X, pd.DataFrame):
            cells = object if isinstance(X, list) else None
            check_array(X, accept_sparse=True, dtype=cells, ensure_all_finite=False, estimator=self)
        elif reset and X.empty:
            raise DerandError(f"X has {len(X)} rows and {X.shape[1]} columns. Training needs some of both.")
        validate_data(self, X, reset=reset, skip_check_array=True)
        return as_frame(X)

    def _encode(self, X: Any) -> Tensor:
        check_is_fitted(self)
        schema = self._model.schema
        assert schema is not None
        return schema.encode(self._frame(X, reset=False).set_axis(schema.inputs, axis=1))[0]

    def _classes(self, y: np.ndarray) -> list[Any]:
        if self.estimator is not None and not _is_classifier(self.estimator):
            raise DerandError(
                f"estimator must be a scikit-learn classifier or None, not {self.estimator!r}. "
                "Constraints are passed as constraints=[...]."
            )
        is_frozen = isinstance(self.estimator, FrozenEstimator)
        if is_frozen:
            check_is_fitted(self.estimator.estimator)
        classes = np.asarray(self.estimator.classes_ if is_frozen else np.unique(y)).tolist()
        if not 2 <= len(classes) <= MAX_CLASSES:
            counted = "one class" if len(classes) == 1 else f"{len(classes):,} classes"
            raise DerandError(f"y has {counted}, but needs from 2 to {MAX_CLASSES}.")
        return classes

    def _known(self, y: np.ndarray, classes: list[Any], groups: Any, sample_weight: Any) -> Known:
        constraints = () if self.constraints is None else self.constraints
        problem = Problem(constraints, objective=self.objective)
        named = named_columns(problem)
        if named and groups is None:
            raise DerandError(
                f"The rates need the column {named[0]!r}. Call fit(X, y, sensitive_features=...)."
            )
        problem.levels = {name: list(map(str, classes)) for name in ("label", *columns_of(problem)[2])}
        known = Known.of(problem, y, classes, groups, "sensitive_features", sample_weight)
        if "group" in named:
            return known
        # No rate tells the groups apart, so no model of them is needed.
        attributes = {name: codes for name, codes in known.labels.attributes.items() if name != "group"}
        return replace(known, labels=replace(known.labels, attributes=attributes))

    def _own_model(
        self, X: Any, classes: list[Any], known: Known, schema: Schema, seed: int
    ) -> tuple[user_estimator.OwnModel | None, Tensor | None]:
        """The user's model, and the probabilities on which the constraints are measured."""
        if self.estimator is None:
            return None, None
        if isinstance(self.estimator, FrozenEstimator):
            own, probabilities = user_estimator.frozen(self.estimator, classes, X, known.labels)
        else:
            own, probabilities = user_estimator.fitted(self.estimator, classes, X, known.labels, schema, seed)
        return own, torch.from_numpy(probabilities)


def _is_classifier(estimator: Any) -> bool:
    return (
        not isinstance(estimator, type)
        and hasattr(estimator, "__sklearn_tags__")
        and is_classifier(estimator)
    )


def _label_column(y: Any, rows: int) -> np.ndarray:
    if y is None:
        raise DerandError("Classifier requires y to be passed, but the target y is None.")
    if isinstance(y, pd.Series):  # scikit-learn would turn nullable integers and booleans into floats
        require_labels(y.to_numpy())
        y = y.to_numpy()
    y = column_or_1d(y, warn=True)
    if len(y) != rows:
        raise DerandError(f"X has {rows} rows, but y has {len(y)}. Give one label for each row.")
    require_labels(y)
    check_classification_targets(y)
    return y


def _warn_if_read(known: Known, frame: pd.DataFrame) -> None:
    sources = {source for name in known.labels.attributes for source in known.sources.get(name, [])}
    if shared := sorted(sources & set(frame.columns)):
        warnings.warn(
            f"X has the column {shared[0]!r}, so the decisions read the group itself. "
            "For decisions that do not, drop it from X.",
            DerandWarning,
            stacklevel=3,
        )
