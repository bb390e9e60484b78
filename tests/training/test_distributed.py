import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from training import distributed_run
from training.distributed_run import CASES, GROUP, X, Y
from training.users import SLACK, Scorer, spread, train

LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder, tests = tmp_path_factory.mktemp("ranks"), Path(__file__).parents[1]
    environment = os.environ | LOOPBACK | {"PYTHONPATH": f"{tests}{os.pathsep}{tests.parent}"}
    command = [sys.executable, distributed_run.__file__, folder]
    subprocess.run(command, env=environment, cwd=folder, check=True, timeout=300)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("case", CASES)
def test_two_processes_agree_count_every_row_once_and_match_one_process(ranks, case):
    first, second = (rank[case] for rank in ranks)
    for name in ("multipliers", "chance", "decisions"):
        assert torch.equal(first[name], second[name])
    assert first["multipliers"].sum() > 0
    assert first["objective"] == pytest.approx((first["chance"] - Y).abs().mean().item(), abs=1e-9)
    assert first["violation"] == pytest.approx(spread(first["chance"], GROUP) - SLACK, abs=1e-7)
    assert first["violation"] <= 0
    assert first["objective"] == pytest.approx(distributed_run.run(case, 1)["objective"], abs=0.02)


def test_metrics_join_processes_that_saw_other_groups_or_no_rows(ranks):
    for rank in ranks:
        assert rank["metrics"] == pytest.approx([spread(X[:, 0] > 0, GROUP)] * 2)


def test_spawned_processes_are_refused_with_the_fix(monkeypatch):
    for name, value in (LOOPBACK | {"MASTER_PORT": ""}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("MASTER_PORT")  # Lightning picks one, which must not outlive the test
    with pytest.raises(Exception, match=r"a script Trainer\(strategy='ddp'\)"):
        train(Scorer(), strategy="ddp_fork", devices=1)
