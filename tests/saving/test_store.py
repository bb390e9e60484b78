import json
import math
import os
import subprocess
import sys
from collections import OrderedDict

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import people
from torch import nn

import derand_torch as dr
from derand_torch.atomic import staged
from derand_torch.saving import folder as store


def test_any_nesting_comes_back(tmp_path):
    shared = torch.arange(6).view(2, 3)
    plain = {"a": [1, (2.5, None, True)], 3: {"$": "tensor"}, (1, "é"): [-math.inf, 2**70, 0.1 + 0.2]}
    tensors = [shared, shared.T, torch.zeros(0), torch.tensor(1.5).bfloat16(), torch.tensor([True])]
    store.write(
        tmp_path / "it", {"plain": plain, "tensors": tensors, "odd": OrderedDict(x=np.float32("nan"))}
    )
    back = store.read(tmp_path / "it")
    assert back["plain"] == plain
    assert math.isnan(back["odd"]["x"])
    torch.testing.assert_close(back["tensors"], tensors, rtol=0, atol=0)


def test_overwriting_is_asked_for_and_replaces_only_a_store(tmp_path):
    store.write(tmp_path / "it", 1)
    with pytest.raises(dr.DerandError, match="exists already"):
        store.write(tmp_path / "it", 2)
    store.write(tmp_path / "it", 3, overwrite=True)
    with pytest.raises(dr.DerandError, match="exists already"):
        store.write(tmp_path, 4, overwrite=True)
    assert store.read(tmp_path / "it") == 3
    assert [each.name for each in tmp_path.iterdir()] == ["it"]


def test_an_error_leaves_the_earlier_folder_and_nothing_else(tmp_path):
    store.write(tmp_path / "it", 1)
    with pytest.raises(dr.DerandError, match="set at /a/0 cannot be saved"):
        store.write(tmp_path / "it", {"a": [{1}]}, overwrite=True)
    with pytest.raises(KeyboardInterrupt), staged(tmp_path / "it", overwrite=True) as folder:
        folder.mkdir()
        raise KeyboardInterrupt
    assert store.read(tmp_path / "it") == 1
    assert [each.name for each in tmp_path.iterdir()] == ["it"]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (store.WEIGHTS, lambda data: data[:-1], "checksum"),
        (store.WEIGHTS, lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (store.DESCRIPTION, lambda data: data[: len(data) // 2], "truncated"),
        (store.DESCRIPTION, lambda data: b"[]", "altered"),
        (store.DESCRIPTION, lambda data: data.replace(b"binary", b"regression"), "checksum"),
        (store.DESCRIPTION, lambda data: data.replace(b'version": 1', b'version": 99'), "newer.*Upgrade"),
    ],
)
def test_changed_files_are_refused(build, tmp_path, name, change, message):
    dr.save(build(dr.VarBin()), tmp_path / "model")
    file = tmp_path / "model" / name
    file.write_bytes(change(file.read_bytes()))
    with pytest.raises(dr.DerandError, match=message):
        dr.load(tmp_path / "model")


def test_other_line_ends_do_no_harm(build, x, tmp_path):
    dr.save(build(dr.VarBin()), tmp_path / "model")
    file = tmp_path / "model" / store.DESCRIPTION
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert torch.equal(dr.load(tmp_path / "model")(x), build(dr.VarBin())(x))


def test_a_wrong_folder_gets_a_hint(build, tmp_path):
    dr.save(build(dr.VarBin()), tmp_path / "models/varbin")
    with pytest.raises(dr.DerandError, match=r"not a saved model.*Did you mean .*varbin"):
        dr.load(tmp_path)
    (tmp_path / "models/varbin" / store.WEIGHTS).unlink()
    with pytest.raises(dr.DerandError, match="is missing"):
        dr.load(tmp_path / "models/varbin")


def test_a_loaded_model_keeps_its_description_when_saved_again(build, tmp_path):
    model, problem = build(dr.Draw()), dr.Problem(dr.tpr() >= 0.8, levels={"label": ["no", "yes"]})
    dr.save(model, tmp_path / "first", problem=problem, strategy=dr.Draw())
    dr.save(dr.load(tmp_path / "first"), tmp_path / "second")
    again = dr.load(tmp_path / "second")
    assert (again.strategy, again.module.origin, repr(again.problem)) == ("draw", model.origin, repr(problem))
    for name in (store.DESCRIPTION, store.WEIGHTS):
        assert (tmp_path / "first" / name).read_bytes() == (tmp_path / "second" / name).read_bytes()
    assert set(again.predict(people()[0].numpy())) == {"no", "yes"}


class Net(nn.Module):
    def __init__(self, activation=nn.Tanh, hidden=6):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(5, hidden), nn.BatchNorm1d(hidden), activation(), nn.Dropout())
        self.last = nn.Linear(hidden, 1, bias=False)

    def forward(self, x):
        return self.last(self.layers(x))


def test_an_architecture_of_ones_own_is_supplied_at_loading(x, tmp_path):
    torch.manual_seed(0)
    model = dr.Derandomize().fit([Net(), Net()], [1, 1], x)["varbin"]
    model.members.bank.path = "inner"
    dr.save(model, tmp_path / "model")
    for network in (Net(), nn.ModuleDict({"inner": Net()})):
        assert torch.equal(dr.load(tmp_path / "model", network)(x), model(x))
        assert network.training and next(network.parameters()).dtype == torch.float32
    with pytest.raises(dr.DerandError, match=r"your own Net.*network="):
        dr.load(tmp_path / "model")
    for wrong in (Net(hidden=7), Net(nn.ReLU)):
        with pytest.raises(dr.DerandError, match="do not match"):
            dr.load(tmp_path / "model", wrong)


def test_numbers_are_checked_where_there_is_no_schema(build, x, tmp_path):
    dr.save(build(dr.Hashing()), tmp_path / "model")
    model, whole = dr.load(tmp_path / "model"), (3 * x).round()
    assert (model.predict(pd.DataFrame(whole.long().numpy())) == build(dr.Hashing())(whole).numpy()).all()
    for rows, message in [
        ([[0] * 5, [math.nan] * 5], "Row 1"),
        ([[1, 2]], "shape"),
        ([["a"] * 5], "numbers"),
    ]:
        with pytest.raises(dr.DerandError, match=message):
            model.predict(rows)


def test_loading_needs_no_training_stack(adult_model, adult_frame, tmp_path):
    adult_frame[:200].to_csv(tmp_path / "rows.csv", index=False)
    script = """
import json, sys, pandas, derand_torch
decisions = derand_torch.load(sys.argv[1]).predict(pandas.read_csv(sys.argv[2]))
print(json.dumps([decisions.tolist(), sorted({"lightning", "hydra", "mlflow", "scipy"} & set(sys.modules))]))
"""
    command = [sys.executable, "-c", script, adult_model, tmp_path / "rows.csv"]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": "7"})
    assert json.loads(printed) == [dr.load(adult_model).predict(adult_frame[:200]).tolist(), []]
