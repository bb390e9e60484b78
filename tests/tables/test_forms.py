"""A file as people save it trains and predicts exactly like a clean one."""

import gzip

import pandas as pd
import pytest
import torch
from helpers import labels_and_groups

from derand_torch.encoding.prepare import prepare
from derand_torch.encoding.source import table_source
from derand_torch.tables.options import ReadOptions

pytestmark = pytest.mark.filterwarnings(
    "error::derand_torch.errors.DerandWarning",
    "ignore:.* (is read as .* text|has blank rows)",
)


def csv(edit=lambda text: text, change=lambda frame: frame, encoding="utf-8", **settings):
    def save(frame, path):
        text = change(frame).to_csv(index=False, **{"lineterminator": "\n"} | settings)
        path.write_bytes(edit(text).encode(encoding))

    return save


def zipped(save):
    def save_zipped(frame, path):
        save(frame, path)
        path.write_bytes(gzip.compress(path.read_bytes()))

    return save_zipped


def thousands(mark, decimal):
    def spell(number):
        return f"{number:,}".translate({ord(","): mark, ord("."): decimal})

    return lambda frame: frame.assign(income=frame.income.map(spell), visits=frame.visits.map(spell))


def parquet(change=lambda frame: frame):
    return lambda frame, path: change(frame).to_parquet(path)


def workbook(frame, path):
    with path.open("wb") as file, pd.ExcelWriter(file, engine="openpyxl") as book:
        pd.DataFrame({"Notes": ["Exported monthly"]}).to_excel(book, sheet_name="About", index=False)
        frame.to_excel(book, sheet_name="Loans", index=False, startrow=2, startcol=1)
        book.sheets["Loans"]["A1"] = "Loans, 2024"


def shouted(frame):
    return frame.assign(**{name: frame[name].str.upper() for name in ("city", "sex", "repaid")})


FORMS = {
    "semicolons": csv(sep=";"),
    "tabs": csv(sep="\t"),
    "pipes": csv(sep="|"),
    "decimal commas": csv(sep=";", decimal=","),
    "quoted decimal commas": csv(decimal=","),
    "thousands commas": csv(change=thousands(",", ".")),
    "thousands points": csv(change=thousands(".", ","), sep=";", decimal=","),
    "thousands spaces": csv(change=thousands("\u202f", ","), sep=";", decimal=","),
    "thousands apostrophes": csv(change=thousands("'", ".")),
    "currency": csv(change=lambda frame: frame.assign(income=frame.income.map("${:,.2f}".format))),
    "bom": csv(encoding="utf-8-sig"),
    "windows-1252": csv(encoding="cp1252"),
    "utf-16": csv(encoding="utf-16", sep="\t"),
    "utf-32": csv(encoding="utf-32"),
    "crlf": csv(lineterminator="\r\n"),
    "cr": csv(lineterminator="\r"),
    "title rows": csv(lambda text: f"Loans, by city\nExported:,2024-05-01\n\n{text}"),
    "sep line": csv(lambda text: f"sep=;\n{text}", sep=";"),
    "blank rows": csv(lambda text: text.replace("\n", "\n\n,,,,,,,\n  \n", 9)),
    "trailing separator": csv(lineterminator=",\n"),
    "stray spaces": csv(lambda text: text.replace(";", " ; "), sep=";"),
    "quote all": csv(quoting=1),
    "header case": csv(change=lambda frame: frame.rename(columns=str.upper)),
    "label case": csv(change=shouted),
    "mixed label case": csv(change=lambda frame: pd.concat([frame[:40], shouted(frame[40:])])),
    "column order": csv(change=lambda frame: frame.iloc[:, ::-1]),
    "yes and no": csv(change=lambda frame: frame.assign(member=frame.member.map({True: "Yes", False: "No"}))),
    "ones and zeros": csv(change=lambda frame: frame.astype({"member": int})),
    "day first": csv(date_format="%d/%m/%Y"),
    "month first": csv(date_format="%m/%d/%y"),
    "dotted dates": csv(date_format="%d.%m.%Y"),
    "month names": csv(date_format="%b %d, %Y"),
    "times": csv(date_format="%Y-%m-%dT%H:%M:%SZ"),
    "question marks": csv(na_rep="?"),
    "NA": csv(na_rep="NA"),
    "gzip": zipped(csv()),
    "parquet": parquet(),
    "narrow parquet": parquet(lambda frame: frame.astype({"ratio": "float32", "city": "category"})),
    "gzipped parquet": zipped(parquet()),
    "xlsx": workbook,
    "gzipped xlsx": zipped(workbook),
}


def train(path):
    return prepare(table_source(path, "repaid", groups=["sex"]), seed=0)


@pytest.fixture(scope="module")
def clean(make_loans, tmp_path_factory):
    csv()(make_loans(), path := tmp_path_factory.mktemp("clean") / "loans.csv")
    return train(path)


@pytest.mark.parametrize("form", FORMS)
def test_training(form, clean, loans, tmp_path):
    FORMS[form](loans, path := tmp_path / "loans")
    data = train(path)
    assert all(map(torch.equal, data.positions.values(), clean.positions.values()))
    for split, expected in zip(data.splits.values(), clean.splits.values(), strict=True):
        assert torch.equal(split.x, expected.x)
        assert torch.equal(split.labels.y, expected.labels.y)
        assert torch.equal(split.labels.attributes["group"], expected.labels.attributes["group"])


@pytest.mark.parametrize("form", FORMS)
def test_prediction(form, clean, loans, tmp_path):
    FORMS[form](loans, path := tmp_path / "loans")
    # Training wrote its years first, so it does not tell what 05/03/2022 is.
    options = ReadOptions(day_first={"day first": True, "month first": False}.get(form))
    (frame,), test = clean.schema.read(path, options), clean.splits["test"]
    y, attributes = labels_and_groups(clean.schema, frame)
    assert torch.equal(clean.schema.encode(frame)[0][clean.positions["test"]], test.x)
    assert torch.equal(y[clean.positions["test"]], test.labels.y)
    assert torch.equal(attributes["group"][clean.positions["test"]], test.labels.attributes["group"])


@pytest.mark.parametrize("dtype", [None, object, "string"])
def test_a_row_of_a_users_frame_encodes_alike_alone(dtype, clean, loans):
    frame, test = loans if dtype is None else loans.astype(dtype), clean.splits["test"]
    alone = torch.cat([clean.schema.encode(frame.iloc[[row]])[0] for row in clean.positions["test"].tolist()])
    assert alone.numpy().tobytes() == test.x.numpy().tobytes()


def test_training_settles_what_a_short_file_leaves_open(loans, tmp_path):
    csv(date_format="%d/%m/%Y")(loans, path := tmp_path / "loans")
    schema = train(path).schema
    path.write_text("income;visits;ratio;city;member;joined\n500;250;1,234;Zürich;1;01/02/2022", "utf-8")
    meant = loans[:1].assign(income=500, visits=250, ratio=1.234, city="Zürich", member=True)
    expected = schema.encode(meant.assign(joined="2022-02-01"))[0]
    assert torch.equal(schema.encode(next(schema.read(path)))[0], expected)
    assert torch.equal(schema.encode(meant.assign(joined=44593))[0], expected)  # a spreadsheet's day count
