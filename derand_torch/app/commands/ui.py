"""`derand ui`: the MLflow dashboard on this project's store, for this machine only."""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, suppress
from http.client import HTTPConnection

from derand_torch.app.tracking.dashboard import DEFAULT_PORT, HOST, VIEW_TAG, results_page, serving
from derand_torch.app.tracking.store import STORE, is_server, require_store, tracking_uri
from derand_torch.errors import DerandError

_SECONDS_TO_STOP = 10
_QUIET = {
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # it would start a dozen more processes
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "PYTHONWARNINGS": "ignore",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=int, default=DEFAULT_PORT, help="default: %(default)s")


def run(arguments: argparse.Namespace) -> None:
    if is_server():
        raise DerandError(
            f"MLFLOW_TRACKING_URI names a server. Open its dashboard at {tracking_uri(shown=True)}"
        )
    require_store()
    _require_free(port := arguments.port)
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.default_int_handler)
    print(f"Starting the dashboard on {tracking_uri(shown=True)}", flush=True)
    with serving(port).acquire(timeout=_SECONDS_TO_STOP, blocking=True):
        _serve(port)


def _serve(port: int) -> None:
    server = _start(port)
    try:
        while server.poll() is None and (links := _links(port)) is None:
            time.sleep(0.2)
        if server.poll() is None:
            print(f"{links}\nPress Ctrl-C to stop.", flush=True)
        raise DerandError(f"The MLflow server stopped with code {server.wait()}. Its messages above say why.")
    except KeyboardInterrupt:
        pass  # the usual way to end
    finally:
        _stop(server)


def _start(port: int) -> subprocess.Popen:
    command = [sys.executable, "-m", "mlflow", "server"]
    command += ["--host", HOST, "--port", str(port), "--workers", "1"]
    command += ["--no-serve-artifacts", "--default-artifact-root", (STORE / "artifacts").resolve().as_uri()]
    command += ["--uvicorn-opts", "--log-level error"]
    # On the command line, others could read the store's password.
    environment = _QUIET | dict(os.environ) | {"MLFLOW_BACKEND_STORE_URI": tracking_uri()}
    # MLflow serves from a child process. In a session of their own, one signal ends both.
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment, start_new_session=True)


def _stop(server: subprocess.Popen) -> None:
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/f", "/t", "/pid", str(server.pid)], capture_output=True)
        return
    with suppress(ProcessLookupError, subprocess.TimeoutExpired, KeyboardInterrupt):
        os.killpg(server.pid, signal.SIGTERM)
        server.wait(_SECONDS_TO_STOP)
    with suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGKILL)


def _require_free(port: int) -> None:
    if not 0 < port < 2**16:
        raise DerandError(f"--port is a number from 1 to 65535, not {port}.")
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        raise DerandError(f"Port {port} is taken or not allowed. Choose another with --port.") from error


def _links(port: int) -> str | None:
    """A line for each of our latest experiments, or None while the server is still starting."""
    try:
        with closing(HTTPConnection(HOST, port, timeout=30)) as connection:
            connection.request("GET", "/api/2.0/mlflow/experiments/search?max_results=20")
            experiments = json.load(connection.getresponse()).get("experiments", [])
    except OSError:
        return None
    address = f"http://{HOST}:{port}"
    ours = [each for each in experiments if any(tag["key"] == VIEW_TAG for tag in each.get("tags", []))]
    return (
        "\n".join(f"{each['name']}: {address}{results_page(each['experiment_id'])}" for each in ours)
        or address
    )
