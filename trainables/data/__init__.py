"""Readers of data sets, and generators of fictitious ones."""
