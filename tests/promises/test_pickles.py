"""Pickles that a release wrote still load, and new ones name nothing private."""

import gzip
import io
import pickle
from pathlib import Path

import pandas as pd
import pytest

import derand_torch as dr

STORED = Path(__file__).with_name("release-pickles")
ROWS = pd.read_csv(STORED / "decisions.csv")
X = ROWS[["income", "job"]]
# They also hold other libraries' objects, which older versions of those cannot read.
pytest.importorskip("numpy", "2")
pytest.importorskip("sklearn", "1.9")


def stored(name):
    return pickle.loads(gzip.decompress((STORED / f"{name}.pickle.gz").read_bytes()))


class PublicOnly(pickle.Unpickler):
    def find_class(self, module, name):
        found = super().find_class(module, name)
        assert not module.startswith("derand_torch") or found is getattr(dr, name, None), (module, name)
        return found


@pytest.mark.parametrize("name", ["boosted", "linear", "unconverted"])
def test_a_classifier_decides_as_it_did_and_pickles_by_public_names(name):
    old = stored(name)
    new = PublicOnly(io.BytesIO(pickle.dumps(old))).load()
    for model in (old, new):
        assert model.predict(X).tolist() == ROWS[name].tolist()
        assert dr.certify(model, X, ROWS["repaid"], ROWS["sex"]).constraints[0].value is not None
    assert (new.constraints, new.objective) == (old.constraints, old.objective)


def test_thresholds_by_group_decide_as_they_did():
    assert stored("scorer").predict(ROWS[["income"]], ROWS["sex"]).tolist() == ROWS["scorer"].tolist()
