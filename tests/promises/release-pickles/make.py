"""Wrote the pickles in this folder, with the package at commit 5400009."""

import gzip
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB

import derand_torch as dr

random = np.random.default_rng(0)
sex = random.choice(["Female", "Male"], 700)
rows = pd.DataFrame({"income": random.normal(sex == "Male").round(2), "job": random.choice(list("abc"), 700)})
rows["repaid"] = np.where(rows["income"] + random.normal(size=700) > 0.5, "yes", "no")
rows["sex"] = sex
train, new = rows[:400], rows[400:].copy()
X, y, groups = train[["income", "job"]], train["repaid"], train["sex"]

parity = [dr.demographic_parity(0.02)]
models = {
    "boosted": dr.Classifier(constraints=[dr.equalized_odds(0.05)], objective=dr.cost(fn=2, fp=1)),
    "linear": dr.Classifier(LogisticRegression(), parity, strategy=dr.VarBin(), positive="no"),
    "unconverted": dr.Classifier(GaussianNB(), [abs(dr.tpr(group="Male") - dr.tpr()) <= 0.02], strategy=dr.Hashing()),
}
for name, model in models.items():
    new[name] = model.fit(X, y, groups).predict(new[["income", "job"]])
scorer = LogisticRegression().fit(X[["income"]], y)
models["scorer"] = dr.from_scorer(scorer, X[["income"]], y, groups, problem=dr.Problem(parity), by_group=True)
new["scorer"] = models["scorer"].predict(new[["income"]], new["sex"])

new.to_csv("decisions.csv", index=False)
for name, model in models.items():
    Path(f"{name}.pickle.gz").write_bytes(gzip.compress(pickle.dumps(model)))
