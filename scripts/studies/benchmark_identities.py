"""What overlapping identity columns cost: each one's false-positive rate is held near everyone's.

Each fit runs in a process of its own, so that its peak memory is its own.
"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd

SLACK = 0.02
FEATURES = 10


def comments(rows: int, columns: int, seed: int) -> tuple[np.ndarray, np.ndarray, pd.DataFrame]:
    """About one row in eight mentions each identity, which shows in the features. Two shift the label."""
    directions = np.random.default_rng(0).normal(size=(32, FEATURES))[:columns] / FEATURES**0.5
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, FEATURES)).astype(np.float32)
    mentions = 1.5 * x @ directions.T + random.logistic(size=(rows, columns)) > 2.7
    log_odds = 1.5 * x[:, 0] + x[:, 1] * x[:, 2] + mentions[:, :2].sum(1) - 1
    y = log_odds + random.logistic(size=rows) > 0
    return x, y.astype(np.int64), pd.DataFrame(mentions.astype(np.int64)).add_prefix("i")


def excess(accepted: np.ndarray, y: np.ndarray, mentions: pd.DataFrame) -> float:
    rates = [accepted[(y == 0) & (mentions[name] == 1)].mean() for name in mentions]
    return max(rates) - accepted[y == 0].mean()


def fit(kind: str, rows: int, columns: int) -> dict:
    import lightning as L
    import torch

    import derand_torch as dr

    x, y, mentions = comments(rows, columns, seed=1)
    constraints = [f"fpr({name}=1) <= fpr() + {SLACK}" for name in mentions]

    class Network(L.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = torch.nn.Sequential(
                torch.nn.Linear(FEATURES, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1)
            )
            self.problem = dr.Problem(constraints)

        def training_step(self, batch, _):
            features, labels, identities = batch
            return self.problem(self.net(features), labels, dict(zip(mentions, identities.T, strict=True)))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    start = time.process_time()
    if kind == "network":
        torch.manual_seed(0)
        data = torch.utils.data.TensorDataset(*map(torch.tensor, (x, y, mentions.to_numpy())))
        post = dr.Derandomize(dr.Auto())
        trainer = L.Trainer(
            max_epochs=3,
            callbacks=[dr.Lagrangian(), post],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            accelerator="cpu",
        )
        trainer.fit(Network(), torch.utils.data.DataLoader(data, 512, shuffle=True))

        def predict(features: np.ndarray) -> np.ndarray:
            return post.models["auto"](torch.from_numpy(features)).numpy()
    else:
        strategy = dr.Distill() if kind == "distill" else None
        predict = dr.Classifier(constraints=constraints, strategy=strategy).fit(x, y, mentions).predict
    cost = {
        "CPU s": time.process_time() - start,
        "MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }

    new_x, new_y, new_mentions = comments(rows, columns, seed=2)
    accepted = predict(new_x)
    return {"model": kind, "columns": columns, **cost} | {
        "train excess": excess(predict(x), y, mentions),
        "test excess": excess(accepted, new_y, new_mentions),
        "test error": (accepted != new_y).mean(),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--columns", type=int, nargs="+", default=[2, 32])
    parser.add_argument(
        "--models", nargs="+", choices=["boosted", "distill", "network"], default=["boosted", "network"]
    )
    arguments = parser.parse_args()
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        jobs = [
            pool.submit(fit, kind, arguments.rows, count)
            for kind in arguments.models
            for count in arguments.columns
        ]
        print(pd.DataFrame(job.result() for job in jobs).round(4).to_string(index=False))
