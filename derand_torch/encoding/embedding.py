"""Sentence embeddings, cached by text."""

import hashlib
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from functools import cache
from typing import Any

import numpy as np
import platformdirs

from derand_torch.errors import DerandError
from derand_torch.progress import counted

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def embed(texts: Sequence[str]) -> np.ndarray:
    """One float32 vector a text. The cache holds hashes and vectors, never the texts."""
    path = platformdirs.user_cache_path("derand_torch", ensure_exists=True) / "embeddings.sqlite"
    keys = [hashlib.sha256(f"{MODEL}\n{text}".encode()).digest() for text in texts]
    with closing(sqlite3.connect(path, timeout=60, isolation_level=None)) as store:
        store.execute("PRAGMA synchronous = OFF")
        store.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB)")
        query = "SELECT key, vector FROM vectors WHERE key = ?"
        vectors = dict(row for key in keys for row in store.execute(query, [key]))
        new = {key: text for key, text in zip(keys, texts, strict=True) if key not in vectors}
        for key in counted("Embedding text", new):
            # One text a call: padding in a batch would change the last bits, and so the row's hash.
            vectors[key] = _model().encode(new[key], show_progress_bar=False).astype("<f4").tobytes()
            store.execute("INSERT OR REPLACE INTO vectors VALUES (?, ?)", [key, vectors[key]])
    return np.stack([np.frombuffer(vectors[key], "<f4") for key in keys])


@cache
def _model() -> Any:
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError as error:
        raise DerandError(
            "Embedding text needs the extra 'text': pip install sentence-transformers."
        ) from error
    try:
        return SentenceTransformer(MODEL, device="cpu")
    except OSError as error:
        raise DerandError(f"Cannot load {MODEL}. Connect to the network once to download it.") from error
