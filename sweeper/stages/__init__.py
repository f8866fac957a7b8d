"""The stages of a sweep. `sweep.py` runs them in order: references, search, probes, audit, report."""
