"""A run's folder beside the user's files, with a kill or a failure at each write."""

import errno
import itertools
import os
import shutil
import sys
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from derand_torch.app import job
from derand_torch.app.output import folder, plots
from derand_torch.app.output.files import config_text, planned_files
from derand_torch.app.output.folder import files_in
from derand_torch.atomic import staged
from derand_torch.errors import DerandError

RELEASE = Path(__file__).parents[1] / "promises" / "release-0.1.0"
MINE = {"loans.csv": b"mine", "models/mine.pkl": b"mine", "models/old/notes.txt": b"mine"}
CHANGES = {"os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod", "os.utime"}
KILLED, FAILED, SURVIVED, UNTOUCHED = range(10, 14)

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(folder, files):
    for name, content in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(content)
    return Path(folder)


def contents(folder="out"):
    names = (name for name in files_in(Path(folder)) if not name.startswith(".derand/"))
    return {name: Path(folder, name).read_bytes() for name in names}


def a_run(name):
    return dict.fromkeys([f"models/{name}/model.json", "config.yaml"], name.encode())


def put(name, overwrite=False, out=Path("out")):
    """What a command does with its folder, around training."""
    folder.check(out, planned_files([name]), name, overwrite)
    folder.publish(make(f"made-{name}", a_run(name)), out, overwrite)
    folder.mark_finished(out)


def in_a_child(work):
    if (child := os.fork()) == 0:
        code = 1
        try:
            code = work()
        finally:
            os._exit(code)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def stopped_at(position, kill, command):
    """Run `command`, and kill it or fail it at that one of its writes."""
    writes = itertools.count()

    def stop(event, arguments):
        is_write = event in CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        if event == "os.mkdir" and Path(arguments[0]).is_dir():
            return
        if is_write and next(writes) == position:
            if kill:
                os._exit(KILLED)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def work():
        sys.addaudithook(stop)
        try:
            command()
        except (DerandError, OSError):
            return FAILED
        return SURVIVED if next(writes) > position else UNTOUCHED

    return in_a_child(work)


def check_each_write(command, check, new, kill):
    """`check` is what any run does first. Returns how many writes there are."""
    had_folder = Path("out").exists()
    before = contents()
    after = {name: content for name, content in before.items() if name in MINE} | new
    if had_folder:
        shutil.copytree("out", "start")
    for position in itertools.count():
        ending = stopped_at(position, kill, command)
        assert ending in ((KILLED, UNTOUCHED) if kill else (FAILED, SURVIVED, UNTOUCHED))
        found = contents()
        if found not in (before, after):  # only a kill among the renames, which the next run takes back
            assert kill and had_folder
            assert found.items() <= before.items() or found.items() <= after.items()
            assert all(found[name] == before[name] for name in MINE if name in before)
            check()
            assert contents() == before
        if ending in (KILLED, FAILED):
            command()
        assert contents() == after
        if ending == UNTOUCHED:
            break
        shutil.rmtree("out")
        if had_folder:
            shutil.copytree("start", "out")
    return position


@needs_fork
@pytest.mark.parametrize("kill", [True, False], ids=["killed", "failed"])
@pytest.mark.parametrize("holds", ["nothing", "the user's files", "a run too"])
def test_a_folder_survives_a_stop_at_each_write(kill, holds):
    overwrite = holds == "a run too"
    if holds != "nothing":
        make("out", MINE)
    if overwrite:
        put("old")

    def check():
        folder.check(Path("out"), [], "", overwrite=True)

    assert check_each_write(lambda: put("new", overwrite), check, a_run("new"), kill) > 10


@needs_fork
@pytest.mark.usefixtures("with_plots")
def test_a_real_run_survives_a_failure_at_each_write_of_its_own_files(derand, table, monkeypatch):
    """These writes come before `out` is touched. The test above takes over from there."""
    calls = []
    with monkeypatch.context() as patch:
        patch.setattr(job, "deliver", lambda *arguments: calls.append(arguments))
        assert (
            derand("train", *table, "strategy=draw", "trainer.max_steps=10", "out=out", "overwrite=true")[0]
            == 0
        )
    ((outcome, *_),) = calls
    make("out", MINE)
    put("old")
    before = contents()
    drawn = plots.draw_all(outcome)
    monkeypatch.setattr(plots, "draw_all", lambda _: drawn)
    with monkeypatch.context() as patch:
        patch.setattr(folder, "publish", lambda *_: os._exit(UNTOUCHED))
        for position in itertools.count():
            endings = {stopped_at(position, kill, lambda: job.deliver(*calls[0])) for kill in (True, False)}
            assert contents() == before and endings <= {KILLED, FAILED, UNTOUCHED}
            if KILLED not in endings:
                break
    assert position > 15
    job.deliver(*calls[0])
    assert contents()["config.yaml"].decode() == config_text(outcome.config)
    assert not list(Path("outputs").glob(".partial-*"))


@pytest.mark.parametrize(
    "name", ["config.yaml", "results.csv", "plots/roc.png", "plots", "models/new/model.json", "report.html/a"]
)
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_users_file_in_the_way_is_named_and_kept(name, overwrite):
    make("out", {name: b"mine"})
    with pytest.raises(DerandError, match=r"is in the way.*Move it") as refusal:
        put("new", overwrite)
    assert contents() == {name: b"mine"}
    Path(str(refusal.value).partition(" is in")[0]).rename("moved")
    put("new", overwrite)
    assert contents() == a_run("new")


def test_a_file_that_was_edited_is_the_users():
    put("old")
    make("out", {"models/old/model.json": b"edited"})
    put("new", overwrite=True)
    assert contents() == a_run("new") | {"models/old/model.json": b"edited"}
    make("out", {"config.yaml": b"edited"})
    with pytest.raises(DerandError, match="changed since"):
        put("new", overwrite=True)


def test_a_run_of_the_first_release_is_replaced_and_the_users_files_stay():
    report = b'<!DOCTYPE html><img src="data:image/png;base64,%s"><footer>Written by derand_torch 0.1.0.'
    earlier = {name: (RELEASE / name).read_bytes() for name in ("config.yaml", "results.csv")} | {
        "splits.csv": b"row,split\n0,test\n",
        "certificate.json": b'{\n "format": 1,\n "strategies": {}}',
        "report.html": report % b64encode(b"a plot"),
        "plots/rates.png": b"a plot",
        "models/varbin/model.json": b"{}",
        "models/varbin/weights.safetensors": b"",
    }
    mine = MINE | dict.fromkeys(["plots/mine.png", "models/mine/model.json", "models/varbin/notes.txt"], b"m")
    make("out", earlier | mine)
    with pytest.raises(DerandError, match="overwrite=true"):
        put("new")
    put("new", overwrite=True)
    assert contents() == mine | a_run("new")


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("overwrite", [False, True])
def test_runs_at_once_leave_one_whole_run(exists, overwrite):
    if exists:
        Path("out").mkdir()

    def is_accepted(name):
        with suppress(DerandError):
            put(name, overwrite)
            return True
        return False

    names = list("abcd")
    with ThreadPoolExecutor(4) as pool:
        accepted = list(itertools.compress(names, pool.map(is_accepted, names)))
    assert len(accepted) == (4 if overwrite else 1)
    assert contents() in map(a_run, accepted)


@pytest.mark.skipif(sys.platform == "win32", reason="folders have no read-only mode")
@pytest.mark.parametrize(("locked", "out"), [("out", "out"), ("out", "out/a/b"), ("out/models", "out")])
def test_a_read_only_folder_is_refused_before_training(locked, out):
    make("out", MINE)
    Path(locked).chmod(0o555)
    with pytest.raises(DerandError, match=f"{locked} is read-only"):
        folder.check(Path(out), planned_files(["new"]), "", overwrite=False)
    Path(locked).chmod(0o755)
    put("new", out=Path(out))
    assert contents(out).items() >= a_run("new").items()


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid() != 0, reason="needs to become another user")
def test_another_users_folder_is_refused_before_training(tmp_path):
    make("out", MINE)
    tmp_path.chmod(0o755)

    def as_nobody():
        os.setuid(65534)
        with pytest.raises(DerandError, match="out is read-only"):
            folder.check(Path("out"), planned_files(["new"]), "", overwrite=False)
        return 0

    assert in_a_child(as_nobody) == 0


def test_an_empty_folder_is_filled_where_nothing_can_be_renamed_onto_one():
    """As on Windows."""
    replace = Path.replace

    def as_windows(source, target):
        assert not Path(target).is_dir()
        return replace(source, target)

    for name in ("out", "model"):
        Path(name).mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "replace", as_windows)
        put("new")
        with staged("model") as folder:
            make(folder, MINE)
    assert (contents(), contents("model")) == (a_run("new"), MINE)
