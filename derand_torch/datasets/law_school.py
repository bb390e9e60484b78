"""Law School. Wightman 1998, LSAC National Longitudinal Bar Passage Study; a processed extract."""

from derand_torch.datasets._download import Download
from derand_torch.encoding.derived import Derived
from derand_torch.encoding.features import Category, Scalar
from derand_torch.encoding.source import Fit, Source

# The file's other columns record the exam, identify the student, or restate race, sex or `ugpa`.
FEATURES: dict[str, Fit] = {
    **dict.fromkeys(("lsat", "ugpa", "zfygpa", "zgpa", "decile1", "decile3", "fam_inc", "tier"), Scalar.fit),
    **dict.fromkeys(("fulltime", "cluster", "gender"), Category.fit),
}
FILE = Download(
    "https://storage.googleapis.com/lawschool_dataset/bar_pass_prediction.csv",
    columns=[*FEATURES, "race1", "pass_bar"],
    rows=22_407,
)


def source(regression: bool) -> Source:
    return Source(
        "law_school",
        lambda: [FILE.read()],
        target="ugpa" if regression else "pass_bar",
        groups=["black"],
        protected="black",
        features=FEATURES,
        derived={
            "black": Derived("race1", "equals", ["black"], ["not black", "black"]),
            "race": Derived("race1", "copy"),
            "sex": Derived("gender", "copy"),
        },
    )
