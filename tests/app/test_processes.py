"""Runs that are killed, interrupted, cut off from their store, or spread over processes."""

import errno
import multiprocessing
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest

import derand_torch as dr
from derand_torch.app.cli import main

LONG = ["strategy=varbin", "trainer.max_steps=200", "batch_size=128", "checkpoint_seconds=0.1"]
SHORT = ["strategy=varbin", "trainer.max_steps=20"]


def stopped(arguments, stop):
    """Sends `stop` to the command once it has a checkpoint, and returns its exit code and its output.

    A fork has its libraries loaded already, which is most of a new process's time.
    """

    def command():
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a test runner in the background ignores it
        sys.stdout = sys.stderr = Path("printed.txt").open("w", buffering=1)  # noqa: SIM115
        sys.exit(main(arguments))

    import_module("derand_torch.app.job")
    import_module("derand_torch.app.run.trainer")
    process = multiprocessing.get_context("fork").Process(target=command)
    process.start()
    while not list(Path().glob("outputs/cache/*.ckpt")):
        assert process.is_alive(), Path("printed.txt").read_text()
        time.sleep(0.02)
    os.kill(process.pid, stop)
    process.join()
    return process.exitcode, Path("printed.txt").read_text()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def whole():
    """Holds the results of the long run when nothing stops it, once a test has made them."""
    return {}


@pytest.mark.parametrize(
    ("stop", "status"), [(signal.SIGKILL, "RUNNING"), (signal.SIGINT, "KILLED"), (signal.SIGTERM, "KILLED")]
)
def test_a_stopped_run_is_unfinished_and_resumes_to_the_same_result(
    derand, table, runs, project, whole, stop, status
):
    code, output = stopped(["train", *table, *LONG, "out=resumed"], stop)
    assert "Traceback" not in output and ("Stopped by SIGTERM" in output) == (stop == signal.SIGTERM)
    assert code != 0
    assert [run.info.status for run in runs()] == [status]
    assert not (project / "resumed").exists()

    code, out, _ = derand("train", *table, *LONG, "out=resumed")
    assert code == 0 and "Resuming" in out
    if not whole:
        assert derand("train", *table, *LONG[:-1], "out=whole", "cache=false")[0] == 0
        whole["results"] = (project / "whole" / "results.csv").read_text()
    assert (project / "resumed" / "results.csv").read_text() == whole["results"]


def test_a_server_that_is_down_is_named_before_training(derand, table, monkeypatch):
    address = f"http://127.0.0.1:{free_port()}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    code, _, err = derand("train", *table)
    assert code != 0 and err.count("\n") == 1 and address in err


def test_a_store_that_breaks_during_the_run_keeps_the_model(derand, table, runs, project):
    (project / "mlruns" / "artifacts").write_text("a file where the artifacts should go")
    code, _, err = derand("train", *table, *SHORT, "out=run")
    assert code != 0 and "safe in run" in err
    assert len(dr.load("run/models/varbin").predict(pd.read_csv("loans.csv"))) == 1800
    (project / "mlruns" / "artifacts").unlink()
    assert "overwrite=true" in derand("train", *table, "strategy=hashing", "out=run")[2]
    assert derand("train", *table, *SHORT, "out=run")[0] == 0
    assert [run.info.status for run in runs()] == ["FAILED", "FINISHED"]


def test_a_full_disk_is_named_and_keeps_the_training(derand, table, runs, project, monkeypatch):
    def no_space(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(pd.DataFrame, "to_csv", no_space)
        code, _, err = derand("train", *table, *SHORT, "out=run")
    assert code != 0 and "No space left" in err and "same command again" in err
    assert not (project / "run").exists()
    code, _, err = derand("train", *table, *SHORT, "out=run")
    assert code == 0 and "Training" not in err
    assert [run.info.status for run in runs()] == ["FAILED", "FINISHED"]


def test_two_processes_give_one_run_and_the_result_of_one(derand, start, table, runs, monkeypatch):
    assert derand("train", *table, "strategy=varbin", "out=one")[0] == 0
    own_config = ["--config-dir", "one", "--config-name", "mine"]  # the other process needs these too
    shutil.copy("one/config.yaml", "one/mine.yaml")
    for name, value in (("MASTER_ADDR", "127.0.0.1"), ("GLOO_SOCKET_IFNAME", "lo")):
        monkeypatch.setenv(name, value)
    process = start("train", *own_config, "out=two", "trainer.strategy=ddp", "trainer.devices=2")
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert [run.info.status for run in runs()] == ["FINISHED"] * 2
    one, two = (pd.read_csv(f"{out}/results.csv").query("method == 'stochastic'") for out in ("one", "two"))
    assert two.violation.iloc[0] <= 0
    assert two.objective.iloc[0] == pytest.approx(one.objective.iloc[0], abs=0.005)


@pytest.mark.parametrize(
    "launcher", [["joblib", "hydra.launcher.n_jobs=2"], ["submitit_local"]], ids=lambda x: x[0]
)
def test_parallel_sweeps(start, table, runs, project, launcher):
    sweep = ["-m", "strategy=hashing,varbin", "model=thresholds", "model.score=income"]
    if launcher[0] == "joblib":  # both jobs find no store, and want the same trees
        shutil.rmtree(project / "mlruns")
        sweep[2:] = ["model=boosted", "task.smoothing=false"]
    process = start("train", *sweep, *table, f"hydra/launcher={launcher[0]}", *launcher[1:])
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert [run.info.status for run in runs()] == ["FINISHED"] * 2
    assert "2 finished runs" in output


def test_a_command_loads_only_what_it_uses(derand, table):
    assert derand("train", *table, *SHORT)[0] == 0
    check = f"""
import sys, contextlib
from derand_torch.app.cli import main

for command in ([], ["train"], ["predict"], ["audit"], ["export"], ["compare"], ["ui"]):
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
assert main(["train", "task.slak=0.1"]) == 1
assert not {{"torch", "lightning", "mlflow", "pandas"}} & set(sys.modules)
assert main({["train", *table, *SHORT, "strategy=hashing"]}) == 0
assert not {{"lightning", "torchmetrics", "sklearn", "torch._dynamo"}} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", check], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "predict" in done.stdout and "Report:" in done.stdout
