"""How long an export takes, and how fast DuckDB and LightGBM decide a Parquet file with the same trees."""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from benchmark_deciding import adult
from common import DERAND, SECONDS, THREADS, measure, show

import derand_torch as dr

PART = 100_000
FLAGS = {
    "LightGBM": ["--lightgbm", "model.txt"],
    "SQL": ["--sql", "model.sql", "--dialect", "duckdb", "--table", "applicants"],
    "ONNX": ["--onnx", "model.onnx", "--raw"],
}
# Each reads the file, decides, and writes down how many rows it accepted.
PROGRAMS = {
    "LightGBM": f"""
import lightgbm, pyarrow.parquet as pq
booster = lightgbm.Booster(model_file="model.txt")
parts = pq.ParquetFile("rows.parquet").iter_batches()
frames = (part.to_pandas(strings_to_categorical=True) for part in parts)
accepted = sum((booster.predict(frame, raw_score=True, num_threads={THREADS}) > 0).sum() for frame in frames)
open("accepted", "w").write(str(accepted))
""",
    "DuckDB": f"""
import duckdb
duckdb.sql("SET threads = {THREADS}; CREATE VIEW applicants AS FROM 'rows.parquet'")
decided = duckdb.sql(open("model.sql").read())
[(accepted, _)] = decided.aggregate("COUNTIF(prediction = '>50K'), SUM(score)").fetchall()
open("accepted", "w").write(str(accepted))
""",
}


def run(rows: int = 10_000_000) -> None:
    frame, y = adult()
    model = dr.Classifier(constraints=[dr.equalized_odds(0.02)], strategy=dr.Distill())
    model.fit(frame, y, frame["sex"])
    with tempfile.TemporaryDirectory() as folder:
        dr.save(model, Path(folder, "model"))
        commands = {name: [*DERAND, "export", "model", *flags] for name, flags in FLAGS.items()}
        found = [(name, measure(command, folder)[0]) for name, command in commands.items()]
        trees = Path(folder, "model.txt").read_text().count("\nTree=")
        show(f"derand export of {trees} trees, with imports and the check", ["format", SECONDS], found)

        table = pa.Table.from_pandas(frame, preserve_index=False)
        random = np.random.default_rng(0)
        with pq.ParquetWriter(Path(folder, "rows.parquet"), table.schema) as writer:
            for _ in range(rows // PART):
                writer.write_table(table.take(random.integers(len(frame), size=PART)))
        decided = [
            (name, *measure([sys.executable, "-c", program], folder), Path(folder, "accepted").read_text())
            for name, program in PROGRAMS.items()
        ]
    lines = [(name, seconds, seconds / decided[0][1], *rest) for name, seconds, *rest in decided]
    show(
        f"{rows:,} rows of Adult from Parquet", ["runtime", SECONDS, "ratio", "GB at most", "accepted"], lines
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    run(parser.parse_args().rows)
