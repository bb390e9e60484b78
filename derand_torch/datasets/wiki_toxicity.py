"""Wiki Toxicity. Wulczyn, Thain and Dixon 2017, and Jigsaw; labelled by their crowd workers; CC0."""

from functools import partial
from pathlib import Path

import pandas as pd

from derand_torch.datasets._download import local_file
from derand_torch.encoding.derived import Derived
from derand_torch.encoding.features import Text
from derand_torch.encoding.source import Source
from derand_torch.errors import DerandError
from derand_torch.tables.reader import read_table
from derand_torch.tables.text import cell, column_of
from derand_torch.tables.values import finite, parse_numbers, to_keys

COMMENTS = "toxicity_annotated_comments.tsv"
ANNOTATIONS = "toxicity_annotations.tsv"
SAMPLE = "wiki_toxicity_sample.csv.gz"
IDENTITY_TERMS = """lesbian gay bisexual transgender trans queer lgbt lgbtq homosexual heterosexual nonbinary
male female african black white european hispanic latino latina latinx mexican canadian american asian indian
arab chinese japanese christian muslim jew jewish buddhist catholic protestant sikh taoist hindu atheist
elderly blind deaf disabled paralyzed""".split()  # noqa: SIM905


def _published(comments: Path, annotations: Path, regression: bool) -> list[pd.DataFrame]:
    """Each comment with its split, and the share of its workers who called it toxic or their majority."""
    votes = read_table(annotations, expected=["rev_id", "toxicity"])
    toxic = column_of(votes, "toxicity")
    shares = pd.Series(finite(toxic, parse_numbers(toxic), "number")).groupby(
        to_keys(column_of(votes, "rev_id"))
    )
    table = read_table(comments, expected=["rev_id", "comment", "split"])
    revisions = column_of(table, "rev_id")
    share = shares.mean().reindex(to_keys(revisions)).to_numpy()
    if pd.isna(share).any():
        raise DerandError(
            f"{cell(revisions, pd.isna(share))}, which {annotations} lacks. Download both again."
        )
    columns = {
        "comment": column_of(table, "comment").str.replace("NEWLINE_TOKEN|TAB_TOKEN", " ", regex=True),
        "toxic": share if regression else (share > 0.5).astype(int),
        "split": column_of(table, "split").replace("dev", "val"),
    }
    return [pd.DataFrame(columns)]


def _sample() -> list[pd.DataFrame]:
    if path := local_file(SAMPLE):
        return [read_table(path, expected=["comment", "toxic"])]
    raise DerandError(
        f"wiki_toxicity is not downloaded for you. Put {COMMENTS} and {ANNOTATIONS} from "
        f"doi:10.6084/m9.figshare.4563973 (or {SAMPLE}) in a folder and set DERAND_DATA_DIR to that folder."
    )


def source(regression: bool) -> Source:
    comments = local_file(COMMENTS)
    annotations = local_file(ANNOTATIONS)
    return Source(
        "wiki_toxicity",
        partial(_published, comments, annotations, regression) if comments and annotations else _sample,
        target="toxic",
        groups=["identity"],
        protected="identity term",
        split="split" if comments and annotations else None,
        features={"comment": Text.fit},
        derived={
            "identity": Derived("comment", "mentions", IDENTITY_TERMS, ["no identity term", "identity term"])
        },
    )
