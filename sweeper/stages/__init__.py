"""The stages of a sweep, one file each. `sweep.py` runs them in order."""
