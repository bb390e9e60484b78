"""The named datasets, each a function that gives its `Source`."""

# ruff: noqa: SIM905
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from derand_torch.encoding.derived import Derived
from derand_torch.encoding.features import Buckets, Category, Scalar, Text
from derand_torch.encoding.source import Fit, Source, as_names
from derand_torch.errors import DerandError, nearest
from derand_torch.tables.download import Download, local_file
from derand_torch.tables.reader import read_chunks, read_table
from derand_torch.tables.text import cell, column_of, fold_name
from derand_torch.tables.values import numbers_in, to_keys, to_levels

EMBEDDED = Path(__file__).parent / "data" / "datasets"  # users' programs read these files by path

ADULT_COLUMNS = """age workclass fnlwgt education education-num marital-status occupation relationship race
sex capital-gain capital-loss hours-per-week native-country income""".split()
ADULT_CATEGORIES = (
    "workclass education marital-status occupation relationship race sex native-country".split()
)
_CRIME_COLUMNS = """
state county community communityname fold population householdsize racepctblack racePctWhite racePctAsian
racePctHisp agePct12t21 agePct12t29 agePct16t24 agePct65up numbUrban pctUrban medIncome pctWWage
pctWFarmSelf pctWInvInc pctWSocSec pctWPubAsst pctWRetire medFamInc perCapInc whitePerCap blackPerCap
indianPerCap AsianPerCap OtherPerCap HispPerCap NumUnderPov PctPopUnderPov PctLess9thGrade PctNotHSGrad
PctBSorMore PctUnemployed PctEmploy PctEmplManu PctEmplProfServ PctOccupManu PctOccupMgmtProf
MalePctDivorce MalePctNevMarr FemalePctDiv TotalPctDiv PersPerFam PctFam2Par PctKids2Par PctYoungKids2Par
PctTeen2Par PctWorkMomYoungKids PctWorkMom NumIlleg PctIlleg NumImmig PctImmigRecent PctImmigRec5
PctImmigRec8 PctImmigRec10 PctRecentImmig PctRecImmig5 PctRecImmig8 PctRecImmig10 PctSpeakEnglOnly
PctNotSpeakEnglWell PctLargHouseFam PctLargHouseOccup PersPerOccupHous PersPerOwnOccHous PersPerRentOccHous
PctPersOwnOccup PctPersDenseHous PctHousLess3BR MedNumBR HousVacant PctHousOccup PctHousOwnOcc
PctVacantBoarded PctVacMore6Mos MedYrHousBuilt PctHousNoPhone PctWOFullPlumb OwnOccLowQuart OwnOccMedVal
OwnOccHiQuart RentLowQ RentMedian RentHighQ MedRent MedRentPctHousInc MedOwnCostPctInc
MedOwnCostPctIncNoMtg NumInShelters NumStreet PctForeignBorn PctBornSameState PctSameHouse85 PctSameCity85
PctSameState85 LemasSwornFT LemasSwFTPerPop LemasSwFTFieldOps LemasSwFTFieldPerPop LemasTotalReq
LemasTotReqPerPop PolicReqPerOffic PolicPerPop RacialMatchCommPol PctPolicWhite PctPolicBlack PctPolicHisp
PctPolicAsian PctPolicMinor OfficAssgnDrugUnits NumKindsDrugsSeiz PolicAveOTWorked LandArea PopDens
PctUsePubTrans PolicCars PolicOperBudg LemasPctPolicOnPatr LemasGangUnitDeploy LemasPctOfficDrugUn
PolicBudgPerPop ViolentCrimesPerPop
""".split()
IDENTITY_TERMS = """lesbian gay bisexual transgender trans queer lgbt lgbtq homosexual heterosexual nonbinary
male female african black white european hispanic latino latina latinx mexican canadian american asian indian
arab chinese japanese christian muslim jew jewish buddhist catholic protestant sikh taoist hindu atheist
elderly blind deaf disabled paralyzed""".split()


def dataset_names() -> list[str]:
    return sorted(_SOURCES)


def named_source(name: str, *, regression: bool = False, groups: Sequence[str] | None = None) -> Source:
    """A dataset with its usual target and groups. Its file is fetched only when it is first read."""
    if name not in _SOURCES:
        raise DerandError(f"There is no dataset {name!r}. {nearest(name, dataset_names())}")
    source = _SOURCES[name](regression)
    if regression:
        source = replace(source, kind="regression")
    if groups is None or list(map(fold_name, as_names(groups))) == list(map(fold_name, source.groups)):
        return source
    return replace(source, groups=as_names(groups), protected=None)


def abalone(regression: bool) -> Source:
    """Nash et al. 1994, UCI, doi:10.24432/C55C7W, CC BY 4.0. The embedded copy has a header added."""
    measures = "length diameter height whole_weight shucked_weight viscera_weight shell_weight".split()
    return Source(
        "abalone",
        partial(read_chunks, EMBEDDED / "abalone.csv.gz"),
        target="rings",
        features={"sex": Category.fit, **dict.fromkeys(measures, Scalar.fit)},
        derived={} if regression else {"rings": Derived("rings", "clip", [5, 14])},
        headerless=("sex", *measures, "rings"),
    )


def adult(regression: bool) -> Source:
    """Becker and Kohavi 1996, UCI, doi:10.24432/C5XW20, CC BY 4.0."""
    return Source(
        "adult",
        partial(read_chunks, EMBEDDED / "adult.data.gz", headerless=ADULT_COLUMNS),
        target="income",
        positive=">50K",
        groups=["sex"],
        protected="Female",
        features={
            **dict.fromkeys(ADULT_CATEGORIES, Category.fit),
            "age": partial(Buckets.fit, percentiles=(25, 50, 75)),
            "capital-gain": partial(Buckets.fit, edges=(1, 4000, 10000)),
            "capital-loss": partial(Buckets.fit, edges=(1, 1800, 1950)),
            "hours-per-week": partial(Buckets.fit, edges=(39, 41, 50)),
            "education-num": partial(Buckets.fit, edges=(8, 9, 11)),
        },
        headerless=ADULT_COLUMNS,
    )


def compas(regression: bool) -> Source:
    """Angwin, Larson, Mattu and Kirchner, ProPublica 2016, on the rows that their analysis keeps."""
    features: dict[str, Fit] = {
        **dict.fromkeys(("c_charge_degree", "race", "score_text", "sex"), Category.fit),
        "age": partial(Buckets.fit, percentiles=(20, 40, 60, 80, 90)),
        "decile_score": partial(Buckets.fit, percentiles=(20, 40, 60, 80, 90), cumulative=True),
        "priors_count": partial(Buckets.fit, percentiles=(50, 70, 80, 90), cumulative=True),
        "days_b_screening_arrest": Scalar.fit,
    }
    file = Download(
        "https://raw.githubusercontent.com/propublica/compas-analysis/master/compas-scores-two-years.csv",
        columns=[*features, "age_cat", "is_recid", "two_year_recid"],
        sha256="c451db85908b2f7fef1d83203bedf6b71ecda0d5af468d82ae62178f91d0cc7d",
    )

    def screened() -> list[pd.DataFrame]:
        table = file.read()
        is_recent = abs(numbers_in(table["days_b_screening_arrest"])) <= 30
        has_case = numbers_in(table["is_recid"]) != -1
        is_ordinary_traffic = to_levels(table["c_charge_degree"]) == "O"
        return [table[is_recent & has_case & ~is_ordinary_traffic & to_levels(table["score_text"]).notna()]]

    return Source("compas", screened, "two_year_recid", groups=["sex"], protected="Female", features=features)


def crime(regression: bool) -> Source:
    """Communities and Crime. Redmond 2009, UCI, doi:10.24432/C53W3X, CC BY 4.0."""
    file = Download(
        "https://archive.ics.uci.edu/ml/machine-learning-databases/communities/communities.data",
        columns=_CRIME_COLUMNS,
        sha256="09e0b5c07eae24c1efab19b2edee05e160e7f5743b6f31e31eec3d73624da2ea",
        headerless=True,
    )
    return Source(
        "crime",
        lambda: [file.read()],
        target="ViolentCrimesPerPop" if regression else "high_crime",
        groups=["race"],
        protected="high black share",
        features=dict.fromkeys(_CRIME_COLUMNS[5:-1], Scalar.fit),  # the first five identify the community
        derived={
            "high_crime": Derived("ViolentCrimesPerPop", "above_percentile", [70]),
            "race": Derived(
                "racepctblack", "above_percentile", [50], ["low black share", "high black share"]
            ),
        },
        headerless=_CRIME_COLUMNS,
    )


def law_school(regression: bool) -> Source:
    """Wightman 1998, LSAC National Longitudinal Bar Passage Study; a processed extract."""
    # The file's other columns record the exam, identify the student, or restate race, sex or `ugpa`.
    features: dict[str, Fit] = {
        **dict.fromkeys("lsat ugpa zfygpa zgpa decile1 decile3 fam_inc tier".split(), Scalar.fit),
        **dict.fromkeys(("fulltime", "cluster", "gender"), Category.fit),
    }
    file = Download(
        "https://storage.googleapis.com/lawschool_dataset/bar_pass_prediction.csv",
        columns=[*features, "race1", "pass_bar"],
        rows=22_407,
    )
    return Source(
        "law_school",
        lambda: [file.read()],
        target="ugpa" if regression else "pass_bar",
        groups=["black"],
        protected="black",
        features=features,
        derived={
            "black": Derived("race1", "equals", ["black"], ["not black", "black"]),
            "race": Derived("race1", "copy"),
            "sex": Derived("gender", "copy"),
        },
    )


def wiki_toxicity(regression: bool) -> Source:
    """Wulczyn, Thain and Dixon 2017, and Jigsaw; labelled by their crowd workers; CC0."""
    names = ("toxicity_annotated_comments.tsv", "toxicity_annotations.tsv", "wiki_toxicity_sample.csv.gz")
    comments, annotations, sample = map(local_file, names)

    def chunks() -> list[pd.DataFrame]:
        if comments and annotations:
            return _published_comments(comments, annotations, regression)
        if sample:
            return [read_table(sample, expected=["comment", "toxic"])]
        raise DerandError(
            f"wiki_toxicity is not downloaded for you. Put {names[0]} and {names[1]} from "
            f"doi:10.6084/m9.figshare.4563973 (or {names[2]}) in a folder and set DERAND_DATA_DIR to it."
        )

    return Source(
        "wiki_toxicity",
        chunks,
        target="toxic",
        groups=["identity"],
        protected="identity term",
        split="split" if comments and annotations else None,
        features={"comment": Text.fit},
        derived={
            "identity": Derived("comment", "mentions", IDENTITY_TERMS, ["no identity term", "identity term"])
        },
    )


def _published_comments(comments: Path, annotations: Path, regression: bool) -> list[pd.DataFrame]:
    """Each comment with its split, and the share of its workers who called it toxic or their majority."""
    votes = read_table(annotations, expected=["rev_id", "toxicity"])
    shares = pd.Series(numbers_in(column_of(votes, "toxicity"))).groupby(to_keys(column_of(votes, "rev_id")))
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


_SOURCES = {each.__name__: each for each in (abalone, adult, compas, crime, law_school, wiki_toxicity)}
