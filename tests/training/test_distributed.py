import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from training import distributed_run
from training.distributed_run import CASES, GROUP, X, Y
from training.users import SLACK, Scorer, spread, train

LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
TESTS = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """Two launchers, each in a folder of its own. As under torchrun, the store is held outside them."""
    listener = socket.create_server(("127.0.0.1", 0))
    address = listener.getsockname()
    store = torch.distributed.TCPStore(*address, is_master=True, master_listen_fd=listener.detach())
    environment = os.environ | LOOPBACK | {"PYTHONPATH": f"{TESTS}{os.pathsep}{TESTS.parent}"}
    environment |= {"MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    folders = [tmp_path_factory.mktemp("node") for _ in range(2)]
    command = [sys.executable, distributed_run.__file__, "1"]
    nodes = [
        subprocess.Popen(command, env=environment | {"NODE_RANK": str(node)}, cwd=folder)
        for node, folder in enumerate(folders)
    ]
    try:
        assert [node.wait(timeout=600) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.kill()
    return [torch.load(folder / f"{rank}.pt") for rank, folder in enumerate(folders)]


@pytest.mark.parametrize("case", CASES)
def test_two_nodes_agree_count_every_row_once_and_match_one_process(ranks, case):
    first, second = (rank[case] for rank in ranks)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert spread(first["decisions"], GROUP) <= (0.1 if case == "sampled" else SLACK)
    assert first["multipliers"].sum() > 0
    assert first["objective"] == pytest.approx((first["chance"] - Y).abs().mean().item(), abs=1e-9)
    assert first["violation"] == pytest.approx(spread(first["chance"], GROUP) - SLACK, abs=1e-7)
    assert first["violation"] <= 0
    assert first["objective"] == pytest.approx(distributed_run.run(case)["objective"], abs=0.02)


def test_metrics_join_processes_that_saw_other_groups_or_no_rows(ranks):
    for rank in ranks:
        assert rank["metrics"] == pytest.approx([spread(X[:, 0] > 0, GROUP)] * 2)


def test_spawned_processes_are_refused_with_the_fix(monkeypatch):
    for name, value in (LOOPBACK | {"MASTER_PORT": ""}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("MASTER_PORT")  # Lightning picks one, which must not outlive the test
    with pytest.raises(Exception, match=r"a script Trainer\(strategy='ddp'\)"):
        train(Scorer(), strategy="ddp_fork", devices=1)
