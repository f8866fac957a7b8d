"""`search.algorithm: front`: the whole front from a few runs."""
