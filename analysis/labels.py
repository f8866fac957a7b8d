"""Short names for cases and settings, shared by tables and figures."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from analysis.front import CASE

Swept = Mapping[str, Sequence[str]]  # by method, the parameters that vary


def case_label(row: Any) -> str:
    return " · ".join(str(row[name]) for name in CASE if pd.notna(row[name]))


def setting_label(row: Any, swept: Swept) -> str:
    """The values of the parameters that the sweep varies, such as `gamma=3 probe_size=100`."""

    def text(value: Any) -> str:
        if pd.isna(value):
            return "none"
        return (
            (f"{value:.0f}" if value.is_integer() else f"{value:.3g}")
            if isinstance(value, float)
            else str(value)
        )

    return " ".join(f"{name}={text(row[name])}" for name in swept.get(row["method"], ()))
