"""One interface over the model families."""
