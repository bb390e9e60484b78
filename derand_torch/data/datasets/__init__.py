"""One module a dataset. Each defines `source(regression: bool) -> Source`."""
