"""What format 1 wrote must open for good. The files in format-1/ are never written again."""

from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import trainer

import derand_torch as dr
from derand_torch.app.run.trainer import StoredCheckpoints
from derand_torch.saving import folder
from derand_torch.training.loader import TensorBatches

FOLDER = Path(__file__).with_name("format-1")
EXPECTED = pd.read_csv(FOLDER / "decisions.csv")


@pytest.mark.filterwarnings("ignore::derand_torch.DerandWarning")
@pytest.mark.parametrize("name", sorted({column.split(":")[0] for column in EXPECTED}))
def test_a_saved_model_makes_the_same_decisions(name):
    found = dr.load(FOLDER / "models" / name).predict(pd.read_csv(FOLDER / "rows.csv"))
    expected = EXPECTED[[column for column in EXPECTED if column.split(":")[0] == name]].to_numpy().ravel()
    exact = expected.dtype.kind != "f"
    assert found.ravel().tolist() == (expected.tolist() if exact else pytest.approx(expected, rel=1e-12))


def test_a_saved_model_of_adult_buckets_its_columns_as_it_did():
    model = dr.load(FOLDER / "adult")
    rows = next(model.schema.read(Path(dr.__file__).parent / "data" / "datasets" / "adult.data.gz"))[:500]
    found = "".join(str(int(label == ">50K")) for label in model.predict(rows))
    assert found == (FOLDER / "adult-decisions.txt").read_text().strip()


def test_a_checkpoint_resumes():
    stored = folder.read(FOLDER / "training.ckpt")
    row = torch.arange(300)
    x = torch.stack([(row * 7 % 31) / 15 - 1 + row % 2, (row * 11 % 29) / 14 - 1], dim=1)
    y, group = (x.sum(1) + (row * 13 % 17) / 8 > 1.5).long(), row % 2
    lagrangian = dr.Lagrangian(every=5)
    runner = trainer(lagrangian, max_steps=60, plugins=[StoredCheckpoints()])
    module = dr.Linear(dr.Problem(dr.demographic_parity(0.05)), x)
    runner.fit(module, TensorBatches(runner, (x, y, group), None, 60, 0), ckpt_path=FOLDER / "training.ckpt")
    earlier = stored["callbacks"]["Lagrangian"]["history"]
    assert [point["step"] for point in lagrangian.history] == list(range(5, 61, 5))
    assert lagrangian.history[:4] == earlier
    assert lagrangian.ensemble.pool.trained.sum() == 24
