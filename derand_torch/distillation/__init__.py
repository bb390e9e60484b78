"""One ordinary scorer with one cut, in place of an ensemble."""
