"""A table as Markdown, CSV and LaTeX. Whatever a cell holds stays plain text."""

import csv
import io
import re
from pathlib import Path
from typing import Any

from analysis.tables import Table

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}"},
}
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~#])", r"\\\1", " ".join(text.split()))


def spreadsheet_text(text: str) -> str:
    """A spreadsheet would run a name such as =1+1 as a formula."""
    return (
        f"'{text}" if text.lstrip(" ").startswith(tuple("=+-@\t\r")) and not _NUMBER.fullmatch(text) else text
    )


def _latex_text(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in " ".join(text.split()))


def markdown_table(header: list[str], rows: list[list[Any]]) -> str:
    first, *rest = (f"| {' | '.join(markdown_text(str(cell)) for cell in row)} |" for row in [header, *rows])
    return "\n".join([first, "|" + "---|" * len(header), *rest])


def as_markdown(table: Table) -> str:
    return f"{markdown_text(table.caption)}\n\n{markdown_table(table.header, table.rows)}\n"


def as_csv(table: Table) -> str:
    csv.writer(text := io.StringIO()).writerows(
        map(spreadsheet_text, row) for row in [table.header, *table.rows]
    )
    return text.getvalue()


def as_latex(table: Table) -> str:
    """It needs the booktabs package."""
    header, *rows = (" & ".join(map(_latex_text, row)) + r" \\" for row in [table.header, *table.rows])
    sides = "".join(
        "r" if any(map(_NUMBER.fullmatch, column)) else "l"
        for column in zip(table.header, *table.rows, strict=True)
    )
    opening = [
        r"\begin{table}",
        rf"\caption{{{_latex_text(table.caption)}}}",
        rf"\begin{{tabular}}{{{sides}}}",
    ]
    return "\n".join(
        [
            *opening,
            r"\toprule",
            header,
            r"\midrule",
            *rows,
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{table}",
            "",
        ]
    )


def write_table(table: Table, folder: Path, prefix: str = "") -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for suffix, form in (("md", as_markdown), ("csv", as_csv), ("tex", as_latex)):
        (folder / f"{prefix}{table.name}.{suffix}").write_text(form(table), encoding="utf-8", newline="")
