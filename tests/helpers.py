"""Small data, a quiet Trainer and a runner of examples, shared by the tests."""

import re
import shlex

import torch

BLOCK = re.compile(r"^```(python|bash)\n(.*?)^```", re.MULTILINE | re.DOTALL)
TRAIN = re.compile(r"^(python train\.py|scripts/run)\b")


def people(rows=2000, seed=0, groups=2, features=5):
    """Rows whose features and base rate depend on the group, so that the best classifier is unfair."""
    random = torch.Generator().manual_seed(seed)
    group = torch.randint(groups, (rows,), generator=random)
    x = torch.randn(rows, features, generator=random)
    x[:, 0] += 1.5 * group / max(1, groups - 1)
    y = torch.rand(rows, generator=random) < torch.sigmoid(1.5 * x[:, 0] + 1.5 * x[:, 1] - 1)
    return x, y.long(), group


def trainer(*callbacks, **settings):
    import lightning as L

    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "accelerator": "cpu",
    }
    return L.Trainer(callbacks=list(callbacks), **quiet | settings)


def fit(module, batch, *strategies, steps=90, lagrangian=None, **settings):
    """Train on one full batch. Returns the two callbacks."""
    import derand_torch as dr
    from derand_torch.training.loader import TensorBatches

    lagrangian, post = lagrangian or dr.Lagrangian(), dr.Derandomize(*strategies)
    runner = trainer(lagrangian, post, max_steps=steps, **settings)
    runner.fit(module, TensorBatches(runner, batch, None, steps, 0))
    return lagrangian, post


def run_examples(page, derand):
    """Run a page's Python blocks and commands in order, but no console blocks."""
    namespace = {"__name__": "example"}
    for language, block in BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            exec(compile(block, page.name, "exec"), namespace)
            continue
        for line in block.replace("\\\n", " ").splitlines():
            command, *arguments = shlex.split(TRAIN.sub("derand train", line), comments=True) or [""]
            if command == "derand":
                code, _, err = derand(*arguments)
                assert code == 0, f"{line}\n{err}"


def labels_and_groups(schema, frame):
    """The codes of a table's own labels and groups."""
    import derand_torch as dr
    from derand_torch.encoding import labelling

    sources = labelling.sources_in(schema, frame, [*schema.attributes, *schema.references])
    _, labels = labelling.labelled(
        schema, dr.Problem(), len(frame), labelling.labels_in(schema, frame), sources
    )
    return labels.y, labels.attributes
