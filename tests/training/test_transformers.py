"""A text gets one answer, and frozen weights cost what they do in the bare network."""

import os
from collections import Counter
from pathlib import Path

import lightning as L
import pytest
import safetensors.torch
import torch
from helpers import run_examples, trainer
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from training.users import GROUP, Net, Scorer, X, Y, chance, loader, train
from transformers import BertConfig, BertForSequenceClassification, BertTokenizer

import derand_torch as dr
from derand_torch.export.graphs import onnx_graph
from derand_torch.fitting.networks import network, rescoring
from derand_torch.kernels.inputs import Inputs

ROWS = 160
PAD = 1  # as RoBERTa's, so that padding is not zeros by luck
NAMES = ["Threshold", "Hashing", "VarBin", "BestIterate", "Draw", "LSH", "Balanced", "Auto"]
WORDS = (X[:ROWS, [1, 0]] * 2).round().clamp(-6, 6).long() + torch.tensor([8, 21])
TEXTS = [torch.cat([pair, 28 + (i * torch.arange(i % 7)) % 11]) for i, pair in enumerate(WORDS)]

pytestmark = pytest.mark.filterwarnings("ignore:.*(constant|cannot all be met):derand_torch.DerandWarning")


def tokens(rows, length=None, left=False):
    length = length or max(len(TEXTS[row]) for row in rows)
    room = [length - len(TEXTS[row]) for row in rows]
    sides = [(more, 0) if left else (0, more) for more in room]
    ids = torch.stack([F.pad(TEXTS[row], side, value=PAD) for row, side in zip(rows, sides, strict=True)])
    return {"input_ids": ids, "attention_mask": (ids != PAD).long(), "token_type_ids": torch.zeros_like(ids)}


def texts(size=20):
    def collate(rows):
        return tokens(rows) | {"labels": Y[rows], "group": GROUP[rows]}

    return DataLoader(range(ROWS), size, collate_fn=collate)


def bert(frozen=False):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = BertConfig(vocab_size=40, pad_token_id=PAD, initializer_range=0.3, **sizes)
    net = BertForSequenceClassification(config)
    net.bert.requires_grad_(not frozen)
    return net


class Classifier(L.LightningModule):
    def __init__(self, frozen=False):
        super().__init__()
        self.net = bert(frozen)
        self.problem = dr.Problem(dr.demographic_parity(0.01), dr.positive_rate() >= 0.703)

    def forward(self, **inputs):
        return self.net(**inputs)

    def training_step(self, batch, _):
        result = self(**{name: value for name, value in batch.items() if name != "group"})
        return self.problem(result.logits, batch["labels"], batch["group"])

    def test_step(self, batch, _):
        pass

    def configure_optimizers(self):
        return torch.optim.Adam([each for each in self.parameters() if each.requires_grad], 0.02)


def size_of(folder):
    return sum(each.nbytes for each in safetensors.torch.load_file(folder / "weights.safetensors").values())


@pytest.fixture(scope="module", params=[False, True], ids=["fine-tuned", "frozen"])
def fitted(request):
    module = Classifier(frozen=request.param)
    strategies = [getattr(dr, name)() for name in NAMES]
    settings = {"lagrangian": dr.Lagrangian(every=4), "strategies": strategies, "max_epochs": 4}
    return module, *train(module, texts(), **settings)


@pytest.mark.parametrize("name", [getattr(dr, name).name for name in NAMES])
def test_one_answer_however_a_text_is_padded_or_passed(fitted, name):
    model = fitted[2].models[name]
    rows = range(60)
    batch = tokens(rows)
    expected = model.explain(**batch)
    calls = [
        model.explain(batch["input_ids"], batch["attention_mask"]),
        model.explain(batch["input_ids"], attention_mask=batch["attention_mask"].bool(), labels=Y[:60]),
        model.explain(tokens(rows, length=30)),
        model.explain(**tokens(rows, length=12, left=True)),
    ]
    for found in calls:
        assert torch.equal(found.decision, expected.decision)
        assert torch.equal(found.cluster, expected.cluster)
    alone = torch.cat([model(TEXTS[row][None]) for row in range(20)])
    assert torch.equal(alone, expected.decision[:20])


def test_the_members_disagree_so_that_the_hash_matters(fitted):
    why = fitted[2].models["hashing"].explain(**tokens(range(ROWS)))
    assert ((why.probability > 0) & (why.probability < 1)).any()
    assert len(why.cluster.unique()) == len({tuple(text.tolist()) for text in TEXTS})


def test_the_reported_figures_are_those_of_the_model(fitted):
    ensemble = fitted[1].ensemble
    error = (chance(ensemble, **tokens(range(ROWS))) - Y[:ROWS]).abs().mean()
    assert fitted[1]._data.compiled.loss(ensemble.training_terms()).item() == pytest.approx(error.item())


def test_a_saved_model_decides_alike(fitted, tmp_path):
    model = fitted[2].models["varbin"]
    dr.save(model, tmp_path / "model")
    loaded = dr.load(tmp_path / "model", network=Classifier())
    batch = tokens(range(ROWS), length=20)
    assert torch.equal(loaded(batch["input_ids"], batch["attention_mask"]), model(**tokens(range(ROWS))))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("frozen", [False, True], ids=["fine-tuned", "frozen"])
def test_trained_on_a_gpu_it_decides_alike_on_the_cpu(frozen):
    settings = {"accelerator": "cuda", "devices": 1, "max_epochs": 4}
    strategies = [dr.Hashing(), dr.VarBin(), dr.Auto()]
    lagrangian, post = train(
        Classifier(frozen), texts(), lagrangian=dr.Lagrangian(every=4), strategies=strategies, **settings
    )
    batch = tokens(range(ROWS))
    on_gpu = {name: each.cuda() for name, each in tokens(range(ROWS), length=12, left=True).items()}
    for model in post.models.values():
        expected, found = model.explain(**batch), model.explain(**on_gpu)
        assert found.decision.is_cuda
        assert torch.equal(found.decision.cpu(), expected.decision)
        assert torch.equal(found.cluster.cpu(), expected.cluster)
    ensemble = lagrangian.ensemble
    ensemble.members.cpu()
    error = (chance(ensemble, **batch) - Y[:ROWS]).abs().mean()
    assert lagrangian._data.compiled.loss(ensemble.training_terms()).item() == pytest.approx(error.item())


@pytest.mark.skipif(not os.environ.get("DERAND_TEST_FULL"), reason="is slow; set DERAND_TEST_FULL=1")
def test_onnx_runtime_runs_it(fitted, tmp_path):
    model = fitted[2].models["hashing"]
    ids, mask, _ = tokens(range(ROWS)).values()
    axes = [{0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}] * 2
    torch.onnx.export(
        model, (ids, mask), tmp_path / "model.onnx", dynamic_shapes=(tuple(axes),), optimize=False
    )
    ids, mask, _ = tokens(range(50), length=20).values()
    assert torch.equal(onnx_graph(tmp_path / "model.onnx")(ids, mask), model(ids, mask))


def test_the_manuals_page_runs_on_a_tiny_bert(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    words = "[UNK] [PAD] [CLS] [SEP] [MASK] is kind helpful odd stupid waste he she man woman".split()  # noqa: SIM905
    BertTokenizer(vocab={word: number for number, word in enumerate(words)}).save_pretrained("tiny")
    bert().save_pretrained("tiny")
    page = (Path(__file__).parents[2] / "docs" / "transformers.md").read_text(encoding="utf-8")
    Path("page.md").write_text(
        page.replace("sentence-transformers/all-MiniLM-L6-v2", "tiny"), encoding="utf-8"
    )
    run_examples(Path("page.md"), None)
    assert "tpr() >= 0.7" in capsys.readouterr().out


@pytest.mark.parametrize("style", ["pad id", "inverted mask", "dict", "with features"])
def test_other_ways_to_mark_padding(style):
    def pooled(self, ids, is_real, features=0):
        return (self.words(ids) * is_real[..., None]).sum(1) + features

    def arguments(ids, x):
        return {
            "pad id": (ids,),
            "inverted mask": (ids, ids == PAD),
            "dict": ({"ids": ids, "keep": (ids != PAD).float()},),
            "with features": (ids, ids != PAD, x),
        }[style]

    run = {
        "pad id": lambda self, ids: pooled(self, ids, ids != PAD),
        "inverted mask": lambda self, ids, skip: pooled(self, ids, ~skip),
        "dict": lambda self, batch: pooled(self, batch["ids"], batch["keep"]),
        "with features": lambda self, ids, keep, x: pooled(self, ids, keep, x[:, :1]),
    }[style]
    members = [Net(run, words=nn.Embedding(40, 1)) for _ in range(2)]
    x = torch.randn(ROWS, 8)  # as many as the longest text has tokens
    models = dr.Derandomize(dr.VarBin(), dr.Hashing()).fit(
        members, [0.5, 0.5], arguments(tokens(range(ROWS))["input_ids"], x)
    )
    for model in models.values():
        expected = model(*arguments(tokens(range(ROWS))["input_ids"], x))
        for padding in ({"length": 20}, {"length": 11, "left": True}):
            assert torch.equal(model(*arguments(tokens(range(ROWS), **padding)["input_ids"], x)), expected)


def test_a_network_that_reads_its_padding_gets_a_warning():
    net = Net(lambda self, ids: self.words(ids).mean(1), words=nn.Embedding(40, 1))
    module = Scorer(net, step=lambda self, b: self.problem(self(b["input_ids"]), b["labels"], b["group"]))
    with pytest.warns(dr.DerandWarning, match="depends on its batch"):
        train(module, texts(size=4), max_steps=2)


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(5, 1)

    def forward(self, second, first):
        return self.layer(torch.cat([second, first], 1))


def test_features_by_position_and_by_keyword():
    model = dr.Derandomize(dr.Hashing()).fit([Two(), Two()], [0.5, 0.5], (X[:, :2], X[:, 2:]))["hashing"]
    assert torch.equal(model(first=X[:, 2:], second=X[:, :2]), model(X[:, :2], X[:, 2:]))


class Counted(nn.Sequential):
    rows = Counter()  # noqa: RUF012  (copies count here too)

    def forward(self, x):
        Counted.rows["trained" if self.training else "evaluated"] += len(x)
        return super().forward(x)


def frozen_body(skip=False):
    def run(self, x):
        hidden = self.body(x.flatten(1)).relu_()
        return self.head(self.middle(hidden).tanh()) + (hidden[:, :1] if skip else 0)

    torch.manual_seed(0)
    body = Counted(nn.Linear(5, 300), nn.Tanh(), nn.Linear(300, 16)).requires_grad_(False)
    return Net(run, body=body, middle=nn.Linear(16, 4), head=nn.Linear(4, 1))


@pytest.mark.parametrize("skip", [False, True], ids=["through the head", "also around it"])
def test_a_frozen_prefix_runs_once_for_each_row(skip):
    Counted.rows.clear()
    strategies = [dr.Auto(), dr.Hashing()]
    images = X[:, None]  # a table's risk scores would be calibrated as well, in a pass of their own
    batches = loader(images, Y, GROUP, batch_size=50)
    lagrangian, post = train(Scorer(frozen_body(skip)), batches, strategies=strategies)
    assert Counted.rows["evaluated"] < 1.4 * len(X)  # once, and about 200 rows that probe the network
    assert len(lagrangian.history) == 16
    members = lagrangian.ensemble.pool.members
    error = (members(members.project(Inputs((images,)))) != Y[:, None]).double().mean(0)
    assert torch.allclose(lagrangian._data.compiled.loss(lagrangian.ensemble.pool.terms), error)
    Counted.rows.clear()
    assert len(post.models["hashing"].members.bank.trained()) > 1
    post.models["hashing"](images)
    assert Counted.rows["evaluated"] == len(X)


class Evaluating(Scorer):
    def test_step(self, batch, _):
        pass


def test_frozen_weights_are_held_once(tmp_path):
    module = Scorer(frozen_body())
    _, post = train(module, strategies=[dr.Hashing(), dr.VarBin()])
    bare = sum(each.nbytes for each in module.parameters())
    model = post.models["hashing"]
    dr.save(model, tmp_path / "model")
    loaded = dr.load(tmp_path / "model", network=frozen_body())
    assert torch.equal(loaded(X), model(X))
    assert size_of(tmp_path / "model") < 1.1 * bare
    for held in (model, loaded):
        assert sum(each.nbytes for each in held.parameters()) < 1.1 * bare
    module.trainer.save_checkpoint(tmp_path / "last.ckpt")
    leaves = torch.utils._pytree.tree_leaves(torch.load(tmp_path / "last.ckpt"))
    assert sum(torch.is_tensor(leaf) and leaf.shape == (16, 300) for leaf in leaves) == 1
    again = dr.Derandomize()
    restored = Evaluating(frozen_body())
    trainer(again).test(restored, loader(), ckpt_path=tmp_path / "last.ckpt", verbose=False)
    assert torch.equal(again.models["hashing"](X), model(X))


def test_plain_layers_with_frozen_weights_still_load_without_their_code(tmp_path):
    net = nn.Sequential(nn.Linear(5, 30).requires_grad_(False), nn.ReLU(), nn.Linear(30, 1))
    model = train(Scorer(net))[1].models["varbin"]
    dr.save(model, tmp_path / "model")
    assert torch.equal(dr.load(tmp_path / "model")(X), model(X))


class Unfreezing(L.Callback):
    def on_train_epoch_start(self, trainer, module):
        module.net.body.requires_grad_(trainer.current_epoch >= 4)


def test_weights_that_are_unfrozen_later_keep_their_earlier_values_also_after_resuming(tmp_path):
    saver = L.pytorch.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    settings = {"callbacks": [Unfreezing(), saver], "enable_checkpointing": True}
    whole, _ = train(Scorer(frozen_body()), loader(), lagrangian=dr.Lagrangian(every=8), **settings)
    resumed = dr.Lagrangian(every=8)
    runner = trainer(resumed, Unfreezing(), max_epochs=8)
    runner.fit(Scorer(frozen_body()), loader(), ckpt_path=tmp_path / "epoch=4.ckpt")
    for lagrangian in (whole, resumed):
        members = lagrangian.ensemble.pool.members
        votes = members(members.project(Inputs((X,))))
        errors = (votes != Y[:, None]).double().mean(0)[2::2]  # after the constants, each snapshot as it was
        assert errors.tolist() == pytest.approx([point["snapshot/objective"] for point in whole.history])


def test_a_large_network_takes_few_snapshots(monkeypatch):
    monkeypatch.setattr(network, "LARGE", 10)
    monkeypatch.setattr(rescoring, "LARGE", 10)
    net = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1))
    lagrangian, _ = train(Scorer(net), loader(), lagrangian=dr.Lagrangian(), max_epochs=3)
    assert [point["step"] for point in lagrangian.history] == [3, 6, 9, 12, 15, 18]
