"""Where a schema's categories lie among its features, so that trees can read each as one column."""

from derand_torch.encoding.features import Category, Levels
from derand_torch.encoding.schema import Schema


def one_hot_runs(schema: Schema) -> list[list[int]]:
    """The `[start, width]` of each."""
    runs = []
    start = 0
    for feature in schema.features:
        if isinstance(feature, Category | Levels):
            runs.append([start, len(feature.names)])
        start += len(feature.names)
    if groups := schema.group_features:
        runs.append([groups[0], len(groups)])
    return runs
