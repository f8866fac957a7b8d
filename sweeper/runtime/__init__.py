"""Runs jobs on Ray: workers, Ray Train and the Ray Data pool."""
