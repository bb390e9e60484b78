import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="session")
def make_loans():
    def make(rows=120, seed=0):
        rng = np.random.default_rng(seed)
        return pd.DataFrame(
            {
                "income": rng.integers(100_00, 2_000_000_00, rows) / 100,
                "visits": rng.integers(0, 40, rows) * 250,
                "ratio": np.where(rng.random(rows) < 0.1, np.nan, rng.integers(0, 5000, rows) / 1000),
                "city": rng.choice(np.array(["Zürich", "New York", "Paris, TX", None]), rows),
                "member": rng.random(rows) < 0.5,
                "joined": pd.Timestamp("2021-01-01") + pd.to_timedelta(rng.integers(0, 900, rows), "D"),
                "sex": rng.choice(["Female", "Male"], rows),
                "repaid": rng.choice(["no", "yes"], rows),
            }
        )

    return make


@pytest.fixture
def loans(make_loans):
    return make_loans()


@pytest.fixture
def fit(tmp_path):
    """Prepare a frame, by way of a CSV file."""
    from derand_torch.encoding.prepare import prepare
    from derand_torch.encoding.source import table_source

    def run(frame, target="repaid", positive=None, groups=("sex",), drop=(), seed=0, **settings):
        frame.to_csv(path := tmp_path / "table.csv", index=False)
        return prepare(table_source(path, target, positive, groups, drop), seed=seed, **settings)

    return run
