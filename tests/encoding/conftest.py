import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from tables.conftest import fit, loans, make_loans

from derand_torch.app.run.setup import build_dataset
from derand_torch.app.settings.files import options
from derand_torch.app.settings.overrides import rewrite
from derand_torch.app.settings.quoting import with_plain_keys
from derand_torch.app.tasks import Parity

__all__ = ["fit", "loans", "make_loans"]


@pytest.fixture
def build(tmp_path):
    """The dataset of a frame or a file, under settings and under arguments as typed on the command line."""

    def run(table, *arguments, model=None, task=None, seed=3, **settings):
        path = table
        if hasattr(table, "to_csv"):
            table.to_csv(path := tmp_path / "table.csv", index=False)
        node = options("dataset")["_common"] | options("dataset")["table"]
        node |= {"path": str(path), "target": "repaid", "groups": ["sex"], **settings}
        for override in OverridesParser.create().parse_overrides(rewrite(arguments)[0]):
            node[override.key_or_group.removeprefix("dataset.")] = with_plain_keys(override.value())
        config = {"seed": seed, "dataset": node, "model": model or {}}
        return build_dataset(config, task or Parity(name="equalized_odds"))

    return run
