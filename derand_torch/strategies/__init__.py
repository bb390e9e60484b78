"""One file a strategy: an ensemble goes in, and a deterministic module comes out."""
