"""Where a schema's categories lie among its features, so that trees can read each as one column."""

from derand_torch.encoding.features import OneHot
from derand_torch.encoding.schema import Schema


def one_hot_runs(schema: Schema) -> list[list[int]]:
    """The `[start, width]` of each."""
    placed = schema.placed_features()
    runs = [[places.start, len(places)] for feature, places in placed if isinstance(feature, OneHot)]
    if groups := schema.group_features:
        runs.append([groups[0], len(groups)])
    return runs
