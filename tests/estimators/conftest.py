import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="session")
def loans():
    """A typed frame with missing values, two and three classes, and a group that the features tell of."""
    random = np.random.default_rng(0)
    rows = 1200
    sex = random.choice(["Female", "Male"], rows)
    frame = pd.DataFrame(
        {
            "income": random.normal(size=rows) + (sex == "Male"),
            "debt": random.normal(size=rows).round(1) * (random.random(rows) < 0.7),
            "seconds": 1.7e9 + random.integers(0, 2000, rows),  # float32 holds every 128th
            "region": pd.Categorical(random.choice(["NA", "EU", "eu", "?", "01", "1"], rows)),
            "owner": random.random(rows) < 0.3 + 0.4 * (sex == "Male"),
        }
    )
    frame.loc[random.random(rows) < 0.15, "income"] = np.nan
    frame.loc[random.random(rows) < 0.1, "region"] = np.nan
    score = (
        2 * frame.income.fillna(2)
        - frame.debt
        + (frame.seconds - 1.7e9 - 1000) / 600
        + 2 * frame.region.isin(["NA", "eu", "1"])
        + 1.5 * frame.region.isna()
        + random.logistic(size=rows)
    ).to_numpy()
    return frame, (score > 3).astype(int), np.digitize(score, [1.5, 4]), sex
