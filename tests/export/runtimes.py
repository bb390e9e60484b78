"""Runs exported files as the docs tell a user to, with nothing of ours. Each gives decisions and scores."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

TABLE = "select's tablé"
ORDER = "row number"


def days(dates):
    return pd.Series(
        (dates.to_numpy("M8[ms]") - np.datetime64(0, "ms")) / np.timedelta64(1, "D"), dates.index
    )


def for_lightgbm(frame):
    texts = frame.select_dtypes("string")
    dates = frame.select_dtypes(["datetime", "datetimetz"])
    return frame.astype(dict.fromkeys(texts, "category")).assign(
        **{name: days(dates[name]) for name in dates}
    )


def lightgbm(path, frame):
    """Its second result is the margin."""
    from lightgbm import Booster

    margins = Booster(model_file=path).predict(for_lightgbm(frame), raw_score=True)
    return margins > 0, margins


def onnx(path, frame):
    from onnxruntime import InferenceSession

    def passed(cells):
        if cells.dtype == "string":
            return cells.fillna("").to_numpy(object)
        return (days(cells) if cells.dtype.kind == "M" else cells).astype(float).to_numpy()

    session = InferenceSession(path)
    return session.run(None, {each.name: passed(frame[each.name]) for each in session.get_inputs()})


def duckdb(path, frame):
    import duckdb

    with duckdb.connect() as connection:
        connection.execute("SET TimeZone = 'UTC'")
        connection.register(TABLE, _numbered(frame))
        return _added(connection.sql(_query(path)).df(), frame)


def spark(session, path, frame):
    pq.write_table(_numbered(frame), rows := Path(path).with_suffix(".parquet"), coerce_timestamps="us")
    session.read.parquet(str(rows)).createOrReplaceTempView(f"`{TABLE}`")
    return _added(session.sql(_query(path)).toArrow().to_pandas(), frame)


def postgres(connection, path, frame):
    from psycopg.sql import SQL, Identifier
    from pyarrow import csv

    rows = _numbered(frame)
    types = {"double": "float8", "float": "float4", "int64": "int8", "bool": "bool", "timestamp": "timestamp"}
    columns = [
        Identifier(each.name) + SQL(" " + types.get(str(each.type).partition("[")[0], "text"))
        for each in rows.schema
    ]
    csv.write_csv(rows, text := io.BytesIO(), csv.WriteOptions(include_header=False))
    with connection.transaction(force_rollback=True), connection.cursor() as cursor:
        cursor.execute(SQL("CREATE TABLE {} ({})").format(Identifier(TABLE), SQL(", ").join(columns)))
        with cursor.copy(SQL("COPY {} FROM STDIN (FORMAT CSV)").format(Identifier(TABLE))) as copy:
            copy.write(text.getvalue())
        cursor.execute(_query(path))
        return _added(
            pd.DataFrame(cursor.fetchall(), columns=[each.name for each in cursor.description]), frame
        )


def _query(path):
    return Path(path).read_text(encoding="utf-8")


def _numbered(frame):
    """Every other missing float is a NaN, and the rest are NULL."""
    table = pa.Table.from_pandas(frame, preserve_index=False)
    for place, (name, cells) in enumerate(frame.items()):
        if cells.dtype in ("float32", "float64"):
            is_null = cells.isna() & (cells.isna().cumsum() % 2 == 0)
            table = table.set_column(place, name, pa.array(cells.to_numpy(), mask=is_null.to_numpy()))
    return table.append_column(ORDER, pa.array(range(len(frame))))


def _added(result, frame):
    assert list(result)[:-2] == [*frame, ORDER]
    return [cells.to_numpy() for _, cells in result.sort_values(ORDER).iloc[:, -2:].items()]
