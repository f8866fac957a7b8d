"""The papers' table layouts, filled with a sweep's results. A missing run is marked, never 0."""

from analysis.sweep import Sweep
from analysis.tables.documents import document_tables
from analysis.tables.harness import harness_tables
from analysis.tables.likelihoods import likelihood_tables
from analysis.tables.people import people_tables, scope_effect
from analysis.tables.table import Table

__all__ = ["Table", "paper_tables", "scope_effect"]


def paper_tables(sweep: Sweep) -> list[Table]:
    if "full_forget_AA" in sweep.results:
        own = people_tables(sweep)
    else:
        own = document_tables(sweep) if "kie_lc" in sweep.results else likelihood_tables(sweep)
    return own + harness_tables(sweep)
