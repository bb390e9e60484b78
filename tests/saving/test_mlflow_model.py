import io
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import pandas as pd

import derand_torch as dr
from derand_torch.app.cli import main
from derand_torch.export.mlflow_model import Served, log_mlflow_model, save_mlflow_model


def request(port, method, path, body=None, kind="application/json"):
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        connection.request(method, path, body, {"Content-Type": kind})
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


@contextmanager
def serving(uri, store, folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = f"-m mlflow models serve -m {uri} --env-manager local --host 127.0.0.1 --port {port}".split()
    server = subprocess.Popen(
        [sys.executable, *command],
        cwd=folder,
        env=os.environ | {"PATH": path, "MLFLOW_TRACKING_URI": store},
        start_new_session=True,
    )
    try:
        deadline = time.monotonic() + 300
        while server.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                request(port, "GET", "/ping")
                break
            time.sleep(0.2)
        yield port
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGTERM)
        server.wait()


def test_a_registered_model_is_served_as_predict_decides(adult_model, adult_frame, tmp_path, monkeypatch):
    import mlflow

    store = f"sqlite:///{tmp_path}/mlflow.db"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    client = mlflow.MlflowClient(store, store)
    run = client.create_run(client.create_experiment("test", str(tmp_path / "artifacts"))).info.run_id
    log_mlflow_model(client, run, adult_model)
    version = client.create_model_version(
        client.create_registered_model("income").name, f"runs:/{run}/model", run
    )
    frame = adult_frame[:500]
    assert frame.isna().any(axis=None)
    frame.to_csv("rows.csv", index=False)
    assert main(["predict", str(adult_model), "rows.csv", "--out", "out.csv"]) == 0
    expected = pd.read_csv("out.csv")["prediction"].tolist()

    with serving(f"models:/income/{version.version}", store, tmp_path) as port:

        def ask(rows):
            return request(
                port, "POST", "/invocations", f'{{"dataframe_records": {rows.to_json(orient="records")}}}'
            )

        assert json.loads(ask(frame)[1])["predictions"] == expected
        assert json.loads(ask(frame.astype({"age": float}))[1])["predictions"] == expected
        for row in [0, 1, *frame.index[frame.isna().any(axis=1)][:5]]:
            assert json.loads(ask(frame.loc[[row]])[1])["predictions"] == [expected[row]]
        records = json.loads(frame[:2].assign(id=["007", None]).to_json(orient="records"))
        body = json.dumps({"dataframe_records": records, "params": {"keep": "id"}})
        assert json.loads(request(port, "POST", "/invocations", body)[1])["predictions"] == [
            {"id": "007", "prediction": expected[0]},
            {"id": None, "prediction": expected[1]},
        ]
        assert ask(frame.assign(age=None))[0] == 200
        status, message = ask(frame.assign(age="old"))
        assert status == 400 and "'age' has 'old'" in message

        for text in (frame.to_csv(index=False), "\ufeff" + frame.to_csv(sep=";", lineterminator="\r\n")):
            status, answer = request(port, "POST", "/invocations", text.encode(), "text/csv")
            assert (status, json.loads(answer).get("predictions")) == (200, expected)
        status, message = request(port, "POST", "/invocations", frame.assign(age="old").to_csv(), "text/csv")
        assert status == 400 and "'age' has 'old'" in message


def test_csv_keeps_its_codes_and_other_models_keep_their_types(adult_model):
    from mlflow.pyfunc import scoring_server
    from mlflow.types import ColSpec, Schema
    from mlflow.types.schema import AnyType

    Served(adult_model)
    for kind, expected in ((AnyType(), ["01", "10"]), ("long", [1, 10])):
        parsed = scoring_server.parse_csv_input(io.StringIO("zip\n01\n10\n"), Schema([ColSpec(kind, "zip")]))
        assert parsed["zip"].tolist() == expected


def test_the_model_brings_its_own_code(adult_model, adult_frame, tmp_path):
    save_mlflow_model(adult_model, tmp_path / "model")
    adult_frame[:20].to_csv(tmp_path / "rows.csv", index=False)
    assert "derand" not in (tmp_path / "model/requirements.txt").read_text()
    script = """
import sys, pandas
sys.path[:0] = ["model/code", "model/code/derand_torch.zip"]
import derand_torch, derand_torch_loader
assert ".zip" in derand_torch.__file__
print(*derand_torch_loader._load_pyfunc("model/data").predict(pandas.read_csv("rows.csv")))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed.split() == dr.load(adult_model).predict(adult_frame[:20]).tolist()
