import hashlib
import json
import os
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from types import SimpleNamespace

import numpy as np
import pandas as pd
import platformdirs
import pytest
import torch
from helpers import labels_and_groups

from derand_torch.datasets import EMBEDDED, dataset_names, named_source
from derand_torch.encoding import embedding
from derand_torch.encoding.prepare import prepare
from derand_torch.encoding.schema import Schema
from derand_torch.errors import DerandError
from derand_torch.tables.download import Download, local_file

pytestmark = pytest.mark.filterwarnings("ignore::derand_torch.errors.DerandWarning")
FILES = {
    "compas": "compas-scores-two-years.csv",
    "crime": "communities.data",
    "law_school": "bar_pass_prediction.csv",
}
EMBEDDED_FILES = {"adult": "adult.data.gz", "abalone": "abalone.csv.gz"}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    (folder := tmp_path / "cache").mkdir()
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda *_, **__: folder)


def file_of(name):
    if name in EMBEDDED_FILES:
        return EMBEDDED / EMBEDDED_FILES[name]
    return local_file(FILES[name]) or pytest.skip(f"DERAND_DATA_DIR is unset or lacks {FILES[name]}")


@pytest.mark.parametrize(
    ("name", "regression", "rows", "kind", "protected"),
    [
        ("adult", False, 32_561, "binary", "Female"),
        ("adult", True, 32_561, "regression", "Female"),
        ("abalone", False, 4_177, "multiclass", None),
        ("compas", False, 6_172, "binary", "Female"),
        ("crime", False, 1_994, "binary", "high black share"),
        ("crime", True, 1_994, "regression", "high black share"),
        ("law_school", False, 22_407, "binary", "black"),
        ("law_school", True, 22_407, "regression", "black"),
    ],
)
def test_a_saved_schema_reads_the_publishers_file(name, regression, rows, kind, protected):
    path = file_of(name)
    data = prepare(named_source(name, regression=regression), seed=0)
    assert sum(len(split) for split in data.splits.values()) == rows
    assert (data.schema.kind, data.protected) == (kind, protected)
    schema, test = Schema.from_json(json.loads(json.dumps(data.schema.to_json()))), data.splits["test"]
    frame = pd.concat(schema.read(path)).loc[data.positions["test"].numpy()]
    y, attributes = labels_and_groups(schema, frame)
    assert torch.equal(schema.encode(frame)[0], test.x)
    assert torch.equal(y, test.labels.y)
    assert all(torch.equal(codes, test.labels.attributes[key]) for key, codes in attributes.items())
    assert not set(schema.inputs) & set(schema.label_inputs)


def test_other_groups_can_be_chosen():
    data = prepare(named_source("adult", groups=["race"]), seed=0)
    assert (len(data.schema.levels["group"]), data.protected) == (5, None)
    assert {"sex", "race"} & set(data.schema.inputs) == {"sex"}


def test_compas_has_four_race_groups():
    file_of("compas")
    levels = prepare(named_source("compas", groups=["race"]), seed=0).schema.levels["group"]
    assert levels == ["African-American", "Caucasian", "Hispanic", "Other"]


def test_names_are_found_by_module():
    assert {*FILES, *EMBEDDED_FILES, "wiki_toxicity"} <= set(dataset_names())
    with pytest.raises(DerandError, match="Did you mean 'adult'"):
        named_source("adlut")


def test_toxicity_keeps_the_authors_split_and_predicts_from_text(tmp_path, monkeypatch):
    monkeypatch.setenv("DERAND_DATA_DIR", os.fspath(tmp_path))
    with pytest.raises(DerandError, match=r"toxicity_annotations\.tsv .* DERAND_DATA_DIR"):
        prepare(named_source("wiki_toxicity"), seed=0)

    embedded = []

    def encode(text, **_):
        embedded.append(text)
        return np.array([len(text), text.count("a")])

    monkeypatch.setattr(embedding, "_model", lambda: SimpleNamespace(encode=encode))
    texts = [f"{'Canadians' if row % 2 else 'People'}NEWLINE_TOKENwrote {'a' * row}" for row in range(12)]
    comments = {"rev_id": np.arange(12.0), "comment": texts, "split": np.repeat(["test", "dev", "train"], 4)}
    votes = {"rev_id": np.arange(12).repeat(3), "toxicity": np.resize([1, 1, 0] * 2 + [0, 0, 1] * 2, 36)}
    pd.DataFrame(comments).to_csv(tmp_path / "toxicity_annotated_comments.tsv", sep="\t", index=False)
    pd.DataFrame(votes).to_csv(tmp_path / "toxicity_annotations.tsv", sep="\t", index=False)

    data = prepare(named_source("wiki_toxicity"), seed=0)
    train = data.splits["train"]
    assert (data.positions["train"].tolist(), train.labels.y.tolist()) == ([8, 9, 10, 11], [1, 1, 0, 0])
    assert [
        data.schema.levels["group"][code] == data.protected for code in train.labels.attributes["group"]
    ] == [
        0,
        1,
        0,
        1,
    ]
    assert torch.equal(
        data.schema.encode(pd.DataFrame({"comment": ["People wrote aaaaaaaa"]}))[0], train.x[:1]
    )
    assert len(embedded) == 12  # the cache served every repeat


@pytest.fixture
def published(tmp_path, monkeypatch):
    """A small file on a loopback server."""
    monkeypatch.delenv("DERAND_DATA_DIR", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "scores.csv").write_bytes(content := b"name,score,score\nAnn,1,1\nBo,2,2\n")
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/scores.csv"
    yield Download(url, ["score"], hashlib.sha256(content).hexdigest())
    server.shutdown()
    server.server_close()


def test_a_download_is_cached_and_keeps_only_its_columns(published, tmp_path):
    download = published
    assert download.read().to_dict("list") == {"score": ["1", "2"]}
    (tmp_path / "scores.csv").unlink()
    assert len(download.read()) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [({"sha256": "0" * 64}, "checksum"), ({"sha256": None, "rows": 3}, "2 rows, not 3")],
)
def test_a_wrong_download_is_not_kept(published, tmp_path, change, message):
    with pytest.raises(DerandError, match=message):
        replace(published, **change).read()
    assert not list((tmp_path / "cache").rglob("scores.csv"))


def test_a_failed_download_says_which_file_goes_where(published, tmp_path, monkeypatch):
    download = published
    (folder := tmp_path / "local").mkdir()
    (tmp_path / "scores.csv").rename(folder / "scores.csv")
    with pytest.raises(DerandError, match=r"Put scores\.csv from .* DERAND_DATA_DIR"):
        download.read()
    monkeypatch.setenv("DERAND_DATA_DIR", os.fspath(folder))
    assert len(download.read()) == 2
    with pytest.raises(DerandError, match=r"not the published file.*'age'"):
        replace(download, columns=["age"]).read()
