"""What reaches a run from the command line, composed by Hydra itself."""

from pathlib import Path

import pandas as pd
import pytest
from hydra import compose, initialize_config_dir
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

import derand_torch as dr
from derand_torch.app.output.files import config_text
from derand_torch.app.settings.files import CONF
from derand_torch.app.settings.interpolation import resolved
from derand_torch.app.settings.overrides import rewrite
from derand_torch.app.settings.quoting import parse, quoted, with_plain_keys
from derand_torch.errors import DerandError


def configs(*arguments):
    """The config of each job."""
    overrides, _ = rewrite(["dataset=table", *arguments])
    (jobs,) = BasicSweeper.split_arguments(OverridesParser.create().parse_overrides(overrides), None)
    for job in jobs:
        assert rewrite(job)[0] == list(job)  # the other processes of a distributed run get these
        with initialize_config_dir(str(CONF), version_base="1.3"):
            yield with_plain_keys(resolved(compose("config", job)))


def values(argument, *others):
    key = argument.partition("=")[0].lstrip("+")
    group, _, name = key.partition(".")
    return [config[group][name] if name else config[group] for config in configs(*others, argument)]


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("out=2024_01_05", "2024_01_05"),
        ("out=1.10", "1.10"),
        ("out=null", None),
        ("out=runs/${seed}_1", "runs/0_1"),
        ("out=100%25", "100%25"),
        ("out=C:\\runs\\1", "C:\\runs\\1"),
        ('out="a,1"', "a,1"),
        ("tracking.experiment=1e3", "1e3"),
        ("dataset.protected=18_25", "18_25"),
        ("dataset.positive=01", "01"),
        ("dataset.positive=+1", "+1"),
        ("dataset.positive=[01,02]", ["01", "02"]),
        ("dataset.positive=[3.10, TRUE, '1,5']", ["3.10", "TRUE", "1,5"]),
        ("dataset.positive=>50K", ">50K"),
        ("dataset.positive=>50,000", ">50,000"),
        ("dataset.positive=[>50K, >50K.]", [">50K", ">50K."]),
        ("dataset.missing=[null,NaN,-999,n/a]", ["null", "NaN", "-999", "n/a"]),
        ("dataset.path=2024.10", "2024.10"),
        ("dataset.target=inf", "inf"),
        ("dataset.target=cost ${k}", "cost ${k}"),
        ("dataset.target=cost \\${k}", "cost ${k}"),
        ("dataset.target=Größe ${", "Größe ${"),
        ('dataset.target=it\'s "5"', 'it\'s "5"'),
        ("dataset.target=[EUR] price", "[EUR] price"),
        ("dataset.drop=[2019,1_2,${x}]", ["2019", "1_2", "${x}"]),
        ("dataset.drop=[Größe, weight [kg], 'a, b', O'Neil,]", ["Größe", "weight [kg]", "a, b", "O'Neil"]),
        ("dataset.weight=2_0", "2_0"),
        ("dataset.split=2_0", "2_0"),
        ("dataset.split=[0.8,0,0.2]", [0.8, 0, 0.2]),
        ("dataset.sheet=2", 2),
        ("dataset.sheet=2024_01", "2024_01"),
        ("dataset.separator=;", ";"),
        ("dataset.separator=,", ","),
        ("dataset.types={zip:category}", {"zip": "category"}),
        ("dataset.types={zip code:category,01:date}", {"zip code": "category", "01": "date"}),
        ("dataset.types={Größe (m): number, 'a:b':date}", {"Größe (m)": "number", "a:b": "date"}),
        ("+seed=1_0", 10),
    ],
)
def test_a_value_arrives_as_typed(argument, expected):
    (found,) = values(argument)
    assert repr(found) == repr(expected)


def test_constraints_need_no_quotes():
    typed = ["Größe", "tpr(a=1, b=max(2, 3)) >= 0.9", "fpr(sex='F') <= 0.1"]
    assert values(f"task.constraints=[{', '.join(typed)}]", "task=custom") == [typed]


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("dataset.protected=18_25,26_35", ["18_25", "26_35"]),
        ("dataset.protected=choice(1.10,'>5')", ["1.10", ">5"]),
        ("dataset.positive=[01,2],[3]", [["01", "2"], ["3"]]),
    ],
)
def test_names_can_be_swept(argument, expected):
    assert values(argument) == expected


def test_types_can_be_set_and_swept_by_column():
    found = configs("dataset.types.zip=category", "dataset.types.Größe v1.2=number,date")
    assert [config["dataset"]["types"] for config in found] == [
        {"zip": "category", "Größe v1.2": kind} for kind in ("number", "date")
    ]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.text("aé1_.%>'\"\\ :=(", min_size=1))
def test_text_that_hydra_refuses_comes_through_unchanged(text):
    text = f"<{text}"
    assert parse(quoted(text, as_text=True)).value() == text


@pytest.mark.parametrize("group", ["strategy", "model", "dataset"])
def test_a_class_of_ones_own_takes_any_setting(group):
    (config,) = configs(f"{group}.depth=3", f"{group}._target_=mine.Mine")
    assert (config[group]["_target_"], config[group]["depth"]) == ("mine.Mine", 3)
    with pytest.raises(DerandError, match="no setting"):
        rewrite([f"{group}.depth=3"])
    assert rewrite([f"{group}.depth=3", "-cd", "mine"]) == ([f"{group}.depth=3"], ["-cd", "mine"])


def test_a_saved_config_reads_back_as_it_was():
    config = {"dataset": {"target": "cost ${k}", "drop": ["a\\${b}", "01", "1_0", "1e3", "no"]}}
    assert OmegaConf.to_container(OmegaConf.create(config_text(config)), resolve=True) == config


@pytest.fixture
def look_alikes(project):
    """A table whose path, columns and cells are spelled as interpolations are."""
    rows = range(240)
    frame = pd.DataFrame(
        {
            "x": [row % 7 for row in rows],
            "g${seed}": [["a${seed}", "b"][row % 2] for row in rows],
            "y${now:%F}": [["no", "${task.slack}"][row % 7 > 3] for row in rows],
            "fold0": [row % 5 for row in rows],
        }
    )
    frame.to_csv("t${seed}.csv", index=False)
    frame.to_excel("t0.xlsx", sheet_name="s${seed}", index=False)
    return "dataset.path=t${seed}.csv"


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("dataset.target=y${now:%F}", ["y${now:%F}"]),
        ("dataset.target=G${seed},fold${seed}", ["G${seed}", "fold0"]),
        ("dataset.drop=[g${seed},fold${seed}]", [["g${seed}", "fold0"]]),
        ("dataset.groups=[g\\${seed}]", [["g${seed}"]]),
        ("dataset.positive=${task.slack}", ["${task.slack}"]),
        ("dataset.protected=a${seed}", ["a${seed}"]),
        ("dataset.weight=g${seed}", ["g${seed}"]),
        ("task.constraints=tpr('g${seed}'='a${seed}') >= ${seed}.5", ["tpr('g${seed}'='a${seed}') >= 0.5"]),
        ("task.objective=error('${k}'=1)", ["error('${k}'=1)"]),
        ("out=g${seed}", ["g0"]),
    ],
)
def test_what_the_table_spells_is_text_and_the_rest_is_interpolated(look_alikes, argument, expected):
    assert values(argument, look_alikes, "task=custom") == expected


def test_a_file_and_a_sheet_are_first_looked_for_as_typed(look_alikes):
    assert values(look_alikes) == ["t${seed}.csv"]
    assert values("dataset.path=t${seed}.xlsx") == ["t0.xlsx"]
    found = values("dataset.sheet=s${seed},other${seed}", "dataset.path=t0.xlsx")
    assert found == ["s${seed}", "other0"]


def test_names_like_settings_last_through_a_sweep_and_its_saved_config(derand, look_alikes):
    names = ["dataset.target=y${now:%F}", "dataset.groups=[g${seed}]", "dataset.positive=${task.slack}"]
    task = ["task=custom", "task.constraints=positive_rate('g${seed}'='a${seed}') <= 0.9"]
    quick = ["strategy=draw", "trainer.max_steps=10"]
    code, _, errors = derand("train", "-m", "dataset=table", look_alikes, *names, *task, *quick, "out=first")
    assert code == 0, errors
    code, _, errors = derand("train", "--config-path", Path("first/0-draw-seed0").resolve(), "out=again")
    assert code == 0, errors
    first, again = (pd.read_csv(f"{out}/results.csv") for out in ("first/0-draw-seed0", "again"))
    pd.testing.assert_frame_equal(first, again)
    schema = dr.load("again/models/draw").schema
    assert (schema.target.column, schema.classes[1]) == ("y${now:%F}", "${task.slack}")
    assert list(schema.attributes["group"].columns) == ["g${seed}"]
