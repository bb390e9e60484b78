"""The fitted model of a `Classifier` whose estimator has no saved form, and so stays in its own library."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.feature_extraction.text import HashingVectorizer
from torch import Tensor

from derand_torch.conversion.user_estimator import OwnModel
from derand_torch.kernels.heads import Heads
from derand_torch.kernels.inputs import Inputs
from derand_torch.saving.model import Model

_WORD_COLUMNS = 256


class UnconvertedModel(Model):
    """`refusal` says why it cannot be saved."""

    def __init__(self, model: Model, estimator: OwnModel, refusal: str) -> None:
        super().__init__(model.module, model.schema, model.problem, model.strategy)
        self.estimator = estimator
        self.refusal = refusal

    def _inputs(self, frame: Any, key: Any = None) -> tuple[Inputs, Tensor | None]:
        x, key = self.encode(words_in(frame) if are_texts(frame) else frame, key)
        bank = self.module.members.bank
        assert isinstance(bank, Heads)
        _, of_group = bank.scorer.factors(x)
        of_label = torch.from_numpy(self._probabilities(frame))
        return Inputs((x,), scores=bank.scorer.joined(of_label, of_group)), key

    def _probabilities(self, frame: Any) -> np.ndarray:
        return self.estimator.probabilities(frame)


def are_texts(X: Any) -> bool:
    """Whether each row is one text, as a Pipeline that begins with a vectorizer takes."""
    is_column = isinstance(X, list | tuple) or len(getattr(X, "shape", ())) == 1
    return is_column and len(X) > 0 and isinstance(next(iter(X)), str)


def words_in(texts: Any) -> pd.DataFrame:
    """What the model of the group and the strategy read of texts."""
    vectorizer = HashingVectorizer(n_features=_WORD_COLUMNS, alternate_sign=False, norm=None, binary=True)
    return pd.DataFrame(vectorizer.transform(texts).toarray().astype(bool)).rename(columns=str)
