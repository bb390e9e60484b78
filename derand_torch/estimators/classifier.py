"""The pipeline as a scikit-learn estimator."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags, check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data
from torch import Tensor

from derand_torch.arguments import checked, optional
from derand_torch.conversion import user_estimator
from derand_torch.conversion.convert import Converted, convert
from derand_torch.conversion.preprocessing import Unconvertible
from derand_torch.distillation.distill import Distill
from derand_torch.encoding.features import Feature
from derand_torch.encoding.frames import as_frame, require_few_categories, typed_feature
from derand_torch.encoding.group_probabilities import no_confidence
from derand_torch.encoding.inheritance import completed, widened
from derand_torch.encoding.intake import columns_in, require_same_order
from derand_torch.encoding.labelling import for_training, positive_last, require_labels
from derand_torch.encoding.schema import Schema, one_hot_runs, with_missing
from derand_torch.encoding.target import MAX_CLASSES
from derand_torch.errors import DerandError, DerandWarning, nearest
from derand_torch.estimators import distilling, pickling, retraining
from derand_torch.estimators.score_members import Elsewhere
from derand_torch.estimators.unconverted import UnconvertedModel, are_texts, words_in
from derand_torch.fitting import pipeline
from derand_torch.fitting.boosted.heads import fit_heads
from derand_torch.fitting.boosted.probabilities import ScorerRecipe
from derand_torch.fitting.evaluation import shortcomings
from derand_torch.fitting.sampling import MAX_BYTES, gather
from derand_torch.kernels.heads import LabelModel
from derand_torch.kernels.inputs import Inputs
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.expressions import Rate
from derand_torch.rates.labels import Labels
from derand_torch.rates.problem import Constraints, Problem, is_regression, named_columns
from derand_torch.retraining.retrain import Retrain
from derand_torch.saving.model import Model
from derand_torch.saving.reasons import reference_of
from derand_torch.solvers.rows import Batch, Rows
from derand_torch.strategies.auto import Auto
from derand_torch.strategies.base import Strategy


def _is_distilled(classifier: "Classifier") -> bool:
    if hasattr(classifier, "_model"):
        return callable(classifier._model.decision_function)  # its AttributeError says why not
    return isinstance(classifier.strategy, Distill)


class Classifier(ClassifierMixin, BaseEstimator):
    """A deterministic classifier that meets rate constraints, and needs no group to decide.

    With `strategy=dr.Distill()` it is one score with one cut, and only training uses the group. With any
    other it estimates each row's group from its features, which some laws treat as using the group.

    Args:
        estimator: The model of the label: any scikit-learn classifier, or by default boosted trees.
            A `FrozenEstimator` is used as it is, and of any other a copy is fitted.
        constraints: Comparisons of rates, presets, or the text form of either.
        objective: The rate to optimise; by default the error.
        random_state: Seeds the default strategy, and an `estimator` without a seed.
        strategy: How the ensemble is made deterministic; by default `Auto`.
        confidence: Tightens the constraints so that they hold on new rows with about this probability.
        smoothing: Whether a small group's rates are blended with those that the model predicts for it.
        positive: The positive one of two labels; by default the greater.
        monotone: By column, 1 if a greater value may only raise the score, or -1. `Distill` keeps to it.
        min_group: Groups with fewer rows are left out of the constraints and of verdicts.
        blank_is_group: If not, rows whose group is blank count for the objective alone.
        previous: The model to retrain from: a saved folder, or a fitted or loaded model.
        max_flips: The largest share of the `previous` model's decisions that may change.

    Attributes:
        classes_: The labels, sorted.
        estimator_: The fitted `estimator`, or None.
    """

    __metadata_request__fit: ClassVar[dict[str, Any]] = {
        "sensitive_features": True,
        "group_probabilities": True,
    }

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
        monotone: Mapping[Any, int] | None = None,
        min_group: int = 0,
        blank_is_group: bool = True,
        previous: Any = None,
        max_flips: float | None = None,
    ) -> None:
        self.estimator = estimator
        self.constraints = constraints
        self.objective = objective
        self.random_state = random_state
        self.strategy = strategy
        self.confidence = confidence
        self.smoothing = smoothing
        self.positive = positive
        self.monotone = monotone
        self.min_group = min_group
        self.blank_is_group = blank_is_group
        self.previous = previous
        self.max_flips = max_flips

    def fit(
        self,
        X: Any,
        y: Any,
        sensitive_features: Any = None,
        sample_weight: Any = None,
        group_probabilities: Any = None,
        **fit_params: Any,
    ) -> Self:
        """Fit the probabilities of each label and group, and the decisions on them.

        Args:
            sensitive_features: Each row's group; or a DataFrame or dict of columns, which rates may name
                and whose intersection is the group.
            sample_weight: How much each row counts, in the models and in every rate.
            group_probabilities: In place of the groups, one column for each; a row's add up to 1.
            fit_params: For the `fit` of the `estimator` and of each fold's copy, such as `eval_set`.
        """
        seed = self._seed()
        strategy = Auto(seed=seed) if self.strategy is None else self.strategy
        if not isinstance(strategy, Strategy):
            raise DerandError(f"{strategy!r} is not a strategy. Pass one such as dr.VarBin().")
        confidence = optional("confidence", self.confidence)
        previous = retraining.previous_model(self.previous, strategy, self.max_flips)
        _require_taker(self.estimator, fit_params)
        require_same_order(
            X=X,
            y=y,
            sensitive_features=sensitive_features,
            sample_weight=sample_weight,
            group_probabilities=group_probabilities,
        )
        if group_probabilities is not None and confidence is not None:
            raise no_confidence()

        frame = self._frame(X)
        y = _label_column(y, len(frame))
        classes = positive_last(self._classes(y), self.positive)
        groups = columns_in(sensitive_features, len(frame), "sensitive_features")
        problem = self._problem(has_columns=bool(groups) or group_probabilities is not None)
        schema, problem, labels = for_training(
            problem, y, classes, groups, sample_weight, group_probabilities
        )
        _warn_if_read(schema, problem, frame)
        if previous and previous.schema.missing:
            schema.missing = previous.schema.missing
            X = frame = with_missing(frame, frame.columns, schema.missing)
        earlier = previous.features_for(schema.target, frame) if previous else []
        distilling.check(
            Distill() if previous else strategy, self.estimator, self.monotone, frame, len(classes)
        )
        width = 1 if len(classes) == 2 else len(classes)
        CompiledProblem.of(problem, width, labels)  # refuses a misspelt group before any training

        own, of_label = self._own_model(X, classes, labels, schema, seed, fit_params)
        converted = _converted(own, X, schema, earlier) if own else None
        label, schema.features = _label_model(converted, frame, len(classes), earlier)
        strategy = distilling.for_table(strategy, schema, self.monotone, own, converted)
        if previous:
            distilling.require_converted(converted)
            strategy = Retrain(strategy, previous, self.max_flips, schema)
        rows, of_label = _rows(schema, frame, labels, of_label, problem)
        recipe = ScorerRecipe(
            one_hot_runs(schema), label, distilling.unread_features(strategy, label, schema)
        )
        heads = partial(fit_heads, recipe=recipe, smoothing=self.smoothing, of_label=of_label)
        module = pipeline.fit(rows, problem, width, heads, strategy, confidence, shortcomings.of_search)

        self._model = Model(module, schema, problem, strategy.name)
        if own and isinstance(converted, str):
            self._model = UnconvertedModel(self._model, own, converted)
        else:
            module.origin = {**module.origin, **reference_of(module, schema, rows.x)}
        self.classes_ = np.array(sorted(classes), object if y.dtype.kind == "O" else None)
        self.estimator_ = own and own.estimator
        return self

    def predict(self, X: Any) -> np.ndarray:
        """One decision a row: the same alone, in any batch and in any order."""
        return self._fitted_model().predict(self._checked(X)).astype(self.classes_.dtype)

    def predict_score(self, X: Any) -> np.ndarray:
        """The estimate that the label is positive, or with more classes `[rows, classes]`.

        With `Distill` it rises with `decision_function`. Otherwise it is the label model's own, and the
        decisions are not a threshold on it.
        """
        model = self._fitted_model()
        X = self._checked(X)
        return model._probabilities(X)[:, 1] if len(self.classes_) == 2 else model.predict_proba(X)

    @available_if(_is_distilled)
    def decision_function(self, X: Any) -> np.ndarray:
        """With `Distill`: each row's margin, which is above zero exactly if it gets the `positive` label."""
        model = self._fitted_model()
        _warn_if_reversed(self.classes_.tolist(), self.positive)
        return model.decision_function(self._checked(X))

    def contributions(self, X: Any) -> pd.DataFrame:
        """With `Distill`: each column's part in each row's margin, and the baseline. They add up to it."""
        return self._fitted_model().contributions(self._checked(X))

    def set_params(self, **params: Any) -> Self:
        """`previous` may be this very Classifier, which then stands for the model that it holds now."""
        if params.get("previous") is self:
            params["previous"] = retraining.model_in(self)
        return super().set_params(**params)

    def __sklearn_clone__(self) -> Self:
        """Cloning would unfit a `previous` Classifier."""
        unchained = object.__new__(type(self))
        unchained.__dict__ = vars(self) | {"previous": None}
        return BaseEstimator.__sklearn_clone__(unchained).set_params(previous=self.previous)

    def __getstate__(self) -> dict[str, Any]:
        return pickling.packed(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(pickling.unpacked(state))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "classes_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        tags.input_tags.string = True
        return tags

    def _fitted_model(self) -> Model:
        """What `dr.load` returns too."""
        check_is_fitted(self)
        return self._model

    def _as_model(self) -> Model:
        """For `dr.save`."""
        if isinstance(model := self._fitted_model(), UnconvertedModel):
            raise DerandError(
                f"This Classifier cannot be saved or run without its estimator, because {model.refusal}. "
                "Use estimator=None, a linear model, or the boosted trees of scikit-learn, LightGBM or "
                "XGBoost; or keep it with pickle."
            )
        return model

    def _seed(self) -> int:
        if isinstance(self.random_state, Integral):
            return checked("seed", self.random_state)
        return int(check_random_state(self.random_state).randint(2**31))

    def _frame(self, X: Any) -> pd.DataFrame:
        if isinstance(X, pd.DataFrame) and X.empty:
            raise DerandError(f"X has {len(X)} rows and {X.shape[1]} columns. Training needs some of both.")
        X = self._checked(X, reset=True)
        frame = words_in(X) if are_texts(X) else as_frame(X)
        require_few_categories(frame)
        return frame

    def _checked(self, X: Any, reset: bool = False) -> Any:
        """As scikit-learn's estimators check their rows. Texts are left to the `estimator`."""
        if self.estimator is not None and are_texts(X):
            return X
        if not hasattr(X, "columns"):
            cells = object if isinstance(X, list) else None
            check_array(X, accept_sparse=True, dtype=cells, ensure_all_finite=False, estimator=self)
        return validate_data(self, X, reset=reset, skip_check_array=True)

    def _classes(self, y: pd.Series) -> list[Any]:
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

    def _problem(self, has_columns: bool) -> Problem:
        problem = Problem(
            () if self.constraints is None else self.constraints,
            objective=self.objective,
            min_group=self.min_group,
            blank_is_group=self.blank_is_group,
        )
        if is_regression(problem):
            raise DerandError(
                "squared_error() and share() are for a regression. Train one with dr.Linear or dr.MLP."
            )
        if (named := named_columns(problem)) and not has_columns:
            raise DerandError(
                f"The rates need the column {named[0]!r}. Call fit(X, y, sensitive_features=...)."
            )
        return problem

    def _own_model(
        self,
        X: Any,
        classes: list[Any],
        labels: Labels,
        schema: Schema,
        seed: int,
        fit_params: dict[str, Any],
    ) -> tuple[user_estimator.OwnModel | None, Tensor | None]:
        """The user's model, and the probabilities on which the constraints are measured."""
        if self.estimator is None:
            return None, None
        if isinstance(self.estimator, FrozenEstimator):
            own, probabilities = user_estimator.frozen(self.estimator, classes, X, labels)
        else:
            own, probabilities = user_estimator.fitted(
                self.estimator, classes, X, labels, schema, seed, fit_params
            )
        return own, torch.from_numpy(probabilities)


def _require_taker(estimator: Any, fit_params: dict[str, Any]) -> None:
    if fit_params and (estimator is None or isinstance(estimator, FrozenEstimator)):
        name = next(iter(fit_params))
        raise DerandError(
            f"fit passes {name} on to the estimator, but there is none to fit. Leave it out. "
            f"{nearest(name, ['sensitive_features', 'sample_weight']) * name.startswith('s')}".strip()
        )


def _converted(
    own: user_estimator.OwnModel, X: Any, schema: Schema, earlier: list[Feature]
) -> Converted | str:
    """The user's model as a kernel, or why it has no such form."""
    try:
        return convert(own, X, schema, earlier)
    except Unconvertible as reason:
        return str(reason)


def _label_model(
    converted: Converted | str | None, frame: pd.DataFrame, classes: int, earlier: list[Feature]
) -> tuple[LabelModel | None, list[Feature]]:
    """The user's model of the label, if there is one, and the features of all models."""
    if isinstance(converted, Converted):
        return converted.kernel, converted.features
    features = [widened(typed_feature(column), earlier) for _, column in frame.items()]
    return Elsewhere(classes) if converted else None, completed(features, earlier)


def _rows(
    schema: Schema, frame: pd.DataFrame, labels: Labels, of_label: Tensor | None, problem: Problem
) -> tuple[Rows, Tensor | None]:
    """The encoded rows, or a weighted sample if they are too large; and their part of `of_label`."""
    size = max(1, MAX_BYTES // (4 * len(schema.feature_names)))

    def batch(start: int) -> Batch:
        part = slice(start, start + size)
        x = torch.from_numpy(schema.feature_matrix(frame.iloc[part])[0])
        return Inputs((x,), scores=None if of_label is None else of_label[part]), labels[part]

    rows = gather(map(batch, range(0, len(frame), size)), len(frame), min_group=problem.min_group)
    if rows.is_sample:
        message = (
            f"The features exceed {MAX_BYTES / 2**30:g} GB, so the constraints are met on a weighted sample "
            f"of {len(rows):,} rows."
        )
        warnings.warn(message, DerandWarning, stacklevel=3)
    return replace(rows, blocks=[Inputs((rows.x,))]), rows.blocks[0].scores


def _is_classifier(estimator: Any) -> bool:
    return (
        not isinstance(estimator, type)
        and hasattr(estimator, "__sklearn_tags__")
        and is_classifier(estimator)
    )


def _label_column(y: Any, rows: int) -> pd.Series:
    if y is None:
        raise DerandError("Classifier requires y to be passed, but the target y is None.")
    name = str(getattr(y, "name", None) or "y")
    if isinstance(y, pd.Series):  # scikit-learn would turn nullable integers and booleans into floats
        require_labels(y)
        y = y.to_numpy()
    y = column_or_1d(y, warn=True)
    if len(y) != rows:
        raise DerandError(f"X has {rows} rows, but y has {len(y)}. Give one label for each row.")
    column = pd.Series(y, dtype=object if y.dtype == object else None, name=name)
    require_labels(column)
    check_classification_targets(y)
    return column


def _warn_if_read(schema: Schema, problem: Problem, frame: pd.DataFrame) -> None:
    sources = {
        part for name in named_columns(problem) if name in schema.attributes for part in schema.parts_of(name)
    }
    if shared := sorted({*sources, *schema.group_probabilities} & set(frame.columns)):
        warnings.warn(
            f"X has the column {shared[0]!r}, so the decisions read the group itself. "
            "For decisions that do not, drop it from X.",
            DerandWarning,
            stacklevel=3,
        )


def _warn_if_reversed(classes: list[Any], positive: Any) -> None:
    """Scikit-learn reads every margin as that of the label that sorts last."""
    other, label = positive_last(classes, positive)
    if label != classes[-1]:
        warnings.warn(
            f"decision_function rises with the positive label, {label!r}. Scikit-learn takes it to rise with "
            f"{other!r}, which sorts last, so scorers such as roc_auc and CalibratedClassifierCV read it "
            f"backwards. For those, fit on y == {label!r} and leave positive out.",
            DerandWarning,
            stacklevel=3,
        )
