"""What the callbacks cost on a real transformer, and whether a text gets one answer.

    DERAND_DATA_DIR=... python scripts/studies/networks.py [frozen] [lora] [answers]

Every fit runs in a process of its own, so that the peak memory is its own. Times are CPU seconds.
"""

import json
import resource
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import lightning as L
import safetensors.torch
import torch
from common import show, timed, trainer
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import derand_torch as dr
from derand_torch.datasets import IDENTITY_TERMS, named_source

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ROWS = 320
TOKENS = 32
EPOCHS = 3
NEW_ROWS = 128
EVERY_STRATEGY = ["Threshold", "Hashing", "VarBin", "BestIterate", "Draw", "LSH", "Balanced", "Auto"]


class Texts:
    def __init__(self) -> None:
        (table,) = named_source("wiki_toxicity", regression=False).chunks()
        table = table.sample(ROWS + NEW_ROWS, random_state=0)
        self.comments = table["comment"].astype(str).tolist()
        self.y = torch.tensor(table["toxic"].astype(float).tolist()).long()
        self.group = torch.tensor(
            [not set(IDENTITY_TERMS).isdisjoint(c.lower().split()) for c in self.comments]
        )
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def tokens(self, rows: Any, **padding: Any) -> dict[str, torch.Tensor]:
        settings = {"padding": True, "truncation": True, "max_length": TOKENS, "return_tensors": "pt"}
        return dict(self.tokenizer([self.comments[row] for row in rows], **settings | padding))

    def loader(self) -> DataLoader[Any]:
        def collate(rows: list[int]) -> tuple[Any, ...]:
            return self.tokens(rows), self.y[rows], self.group[rows]

        return DataLoader(range(ROWS), 32, shuffle=True, collate_fn=collate)


class Classifier(L.LightningModule):
    def __init__(self, kind: str) -> None:
        super().__init__()
        self.net = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=2)
        if kind == "lora":
            self.net = get_peft_model(self.net, LoraConfig(r=8, task_type="SEQ_CLS"))
        else:
            self.net.bert.requires_grad_(False)
        self.lr = 0.003 if kind == "lora" else 0.03
        self.problem = dr.Problem(dr.demographic_parity(0.02), dr.tpr() >= 0.8)

    def training_step(self, batch: Any, _: int) -> torch.Tensor:
        tokens, y, group = batch
        return self.problem(self.net(**tokens).logits, y, group)

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam([each for each in self.parameters() if each.requires_grad], self.lr)


def measure(kind: str, with_callbacks: bool) -> dict[str, float]:
    torch.manual_seed(0)
    texts = Texts()
    module = Classifier(kind)
    post = dr.Derandomize(dr.VarBin(), dr.Hashing())
    runner = trainer(*([dr.Lagrangian(), post] if with_callbacks else []), max_epochs=EPOCHS)
    figures = {"fit, CPU s": timed(lambda: runner.fit(module, texts.loader()))[0]}
    figures["peak memory, MB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    with TemporaryDirectory() as scratch:
        if with_callbacks:
            dr.save(post.models["varbin"], Path(scratch, "model"))
        else:
            safetensors.torch.save_model(module.net, f"{scratch}/weights")
        figures["saved, MB"] = sum(f.stat().st_size for f in Path(scratch).rglob("*") if f.is_file()) / 1e6
    batches = [texts.tokens(range(start, start + 32)) for start in range(ROWS, ROWS + NEW_ROWS, 32)]
    for name in ("varbin", "hashing"):
        model = post.models[name] if with_callbacks else module.net.eval()
        with torch.no_grad():
            seconds, _ = timed(lambda model=model: [model(**batch) for batch in batches], repeats=3)
        figures[f"CPU ms a row, {name}"] = 1000 * seconds / NEW_ROWS
    if with_callbacks:
        figures["networks"] = len(post.models["varbin"].members.bank.trained())
    return figures


def compare(kind: str) -> None:
    def in_own_process(side: str) -> dict[str, float]:
        done = subprocess.run(
            [sys.executable, __file__, "--one", kind, side], capture_output=True, check=True
        )
        return json.loads(done.stdout.splitlines()[-1])

    bare = in_own_process("bare")
    ours = in_own_process("callbacks")
    rows = [[name, bare[name], ours[name], ours[name] / bare[name]] for name in bare]
    show(f"{kind}, {ours['networks']} networks in the model", ["", "bare", "with callbacks", "ratio"], rows)


def answers() -> None:
    torch.manual_seed(0)
    texts = Texts()
    post = dr.Derandomize(*(getattr(dr, name)() for name in EVERY_STRATEGY))
    trainer(dr.Lagrangian(), post, max_epochs=EPOCHS).fit(Classifier("frozen"), texts.loader())
    new = range(ROWS, ROWS + NEW_ROWS)
    batch = texts.tokens(new)
    padded = texts.tokenizer.pad({**batch}, padding="max_length", max_length=TOKENS + 16, return_tensors="pt")
    rows = []
    for name, model in post.models.items():
        why = model.explain(**batch)
        others = [
            torch.cat([model(**texts.tokens([row])) for row in new]),
            model(**padded),
            model(batch["input_ids"], batch["attention_mask"]),
        ]
        rows.append(
            [name, int((why.probability < 1).sum()), *(int((o != why.decision).sum()) for o in others)]
        )
    header = ["strategy", "members disagree", "alone", "padded further", "by position"]
    show(f"Of {NEW_ROWS} decisions, those that differ from a keyword call's", header, rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(measure(sys.argv[2], sys.argv[3] == "callbacks")))
    else:
        for part in sys.argv[1:] or ["frozen", "lora", "answers"]:
            answers() if part == "answers" else compare(part)
