"""What format 2 wrote must open for good. The files in format-2/ are never written again."""

import dataclasses
import inspect
import json
from pathlib import Path

import pandas as pd
import pytest
from helpers import trainer
from promises import networks

import derand_torch as dr
import derand_torch.saving.save_load  # registers every tag
from derand_torch.encoding.features import ENCODINGS
from derand_torch.encoding.schema import Schema
from derand_torch.kernels.saved_module import SavedModule

PROMISES = Path(__file__).parent
FOLDER = PROMISES / "format-2"
ROWS = pd.read_csv(FOLDER / "rows.csv", dtype=str, keep_default_na=False)
MODELS = sorted(folder.name for folder in (FOLDER / "models").iterdir())
TABLE_MODELS = [name for name in MODELS if name != "tokens"]
# Its fields are of format 2, but an older reader can ignore them and decide alike.
OF_FORMAT_1 = "calibrated"

pytestmark = pytest.mark.filterwarnings("ignore::derand_torch.DerandWarning")


def load(name):
    return dr.load(FOLDER / "models" / name, network=networks.Reader() if name == "tokens" else None)


def expected(name):
    return pd.read_csv(FOLDER / "decisions" / f"{name}.csv", dtype={"reason_1": str, "reason_2": str})


def document(folder):
    return json.loads((folder / "model.json").read_text())


def kinds_in(node):
    """The tag or encoding of each object in some JSON, with each of its fields."""
    if isinstance(node, dict):
        if kind := node.get("$") or node.get("encoding"):
            yield from ((kind, field) for field in node)
        node = list(node.values())
    for child in node if isinstance(node, list) else []:
        yield from kinds_in(child)


def stored(pattern):
    return {pair for file in PROMISES.glob(pattern) for pair in kinds_in(document(file.parent))}


@pytest.mark.parametrize("name", TABLE_MODELS)
def test_a_saved_model_gives_the_same_decisions_scores_and_reasons(name):
    table = expected(name).fillna("")
    rows = ROWS[: len(table)]
    if name == "headerless":
        rows = rows.set_axis([str(place + 1) for place in range(rows.shape[1])], axis=1)
    found = load(name).decide(rows, score="score" in table, reasons=2)
    pd.testing.assert_frame_equal(found, table, check_dtype=False, rtol=0, atol=1e-7)


def test_a_network_of_tokens_hashes_and_decides_as_it_did():
    model = load("tokens").module
    padded_left = {"mask": networks.MASK[:1].roll(4), "ids": networks.IDS[:1].roll(4)}
    explained = model.explain(networks.IDS, networks.MASK)
    assert explained.decision.tolist() == expected("tokens").prediction.tolist()
    assert explained.cluster.tolist() == expected("tokens").cluster.tolist()
    assert model.explain(**padded_left).cluster == explained.cluster[0]


def test_a_lightning_checkpoint_holds_its_models():
    post = dr.Derandomize(dr.Hashing())
    trainer(post).test(networks.Moderator(), networks.loader(), FOLDER / "tokens.ckpt", weights_only=True)
    decisions = post.models["hashing"](networks.IDS, networks.MASK)
    assert decisions.tolist() == expected("tokens").prediction.tolist()


def test_load_opens_a_lightning_checkpoint():
    model = dr.load(FOLDER / "tokens.ckpt", network=networks.Reader())
    assert model(networks.IDS, networks.MASK).tolist() == expected("tokens").prediction.tolist()


@pytest.mark.parametrize("epochs", [48, 56], ids=["finished", "training on"])
def test_a_lightning_checkpoint_resumes(epochs):
    lagrangian, post = dr.Lagrangian(every=8), dr.Derandomize(dr.Hashing())
    runner = trainer(lagrangian, post, max_epochs=epochs)
    runner.fit(networks.Moderator(), networks.loader(), ckpt_path=FOLDER / "tokens.ckpt", weights_only=True)
    assert [point["step"] for point in lagrangian.history] == list(range(8, epochs + 1, 8))
    _, _, y, _ = networks.loader().dataset.tensors
    error = (post.models["hashing"](networks.IDS, networks.MASK) != y).double().mean()
    assert error <= (expected("tokens").prediction != y.long().numpy()).mean() + 0.05


def test_a_saved_model_knows_its_training_rows():
    with pytest.warns(dr.DerandWarning, match="that the model was trained on"):
        dr.certify(load("boosted"), ROWS[::-1])


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_written_in_the_oldest_format_that_holds_it(name, tmp_path):
    dr.save(load(name), tmp_path / "again")
    assert document(tmp_path / "again")["format_version"] == (1 if name == OF_FORMAT_1 else 2)


def test_a_new_model_that_uses_nothing_new_is_format_1(derand, table):
    assert derand("train", *table, "trainer.max_steps=20", "strategy=varbin", "out=run")[0] == 0
    written = document(Path("run/models/varbin"))
    released = document(PROMISES / "format-1" / "models" / "varbin")
    assert written["format_version"] == 1
    assert set(kinds_in(written)) <= stored("format-1/**/model.json")
    assert written["content"].keys() == released["content"].keys()
    assert written["content"]["schema"].keys() == released["content"]["schema"].keys()


def test_every_tag_encoding_and_field_has_an_example():
    examples = stored("**/model.json")
    built = SavedModule.by_tag | ENCODINGS
    del built["Text"]  # it needs a download
    built.pop("elsewhere", None)  # only a pickle holds it
    assert built.keys() - {kind for kind, _ in examples} == set()

    fields = {
        (kind, each.name)
        for kind, made in built.items()
        for each in inspect.signature(made).parameters.values()
        if each.kind == each.POSITIONAL_OR_KEYWORD
    }
    assert fields - examples == set()

    schemas = [document(each)["content"]["schema"] or {} for each in PROMISES.glob("format-*/models/*")]
    assert {field.name for field in dataclasses.fields(Schema)} == set().union(*schemas)


def test_every_tag_and_field_is_described():
    page = (PROMISES.parents[1] / "docs" / "format.md").read_text(encoding="utf-8")
    names = {name for pair in stored("**/model.json") for name in pair} - {"$"}
    names |= {field.name for field in dataclasses.fields(Schema)}
    assert {name for name in names if f"`{name}`" not in page} == set()
