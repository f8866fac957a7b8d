"""The options that several groups of commands share."""

from typing import Annotated

from typer import Argument, Option

from trainables.errors import InputError

AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Folder = Annotated[str, Argument(metavar="DIR", help="A run folder.")]
TrustCode = Annotated[
    bool, Option("--trust-code", help="Allow the plugins and the model code that the folder names.")
]
Columns = Annotated[
    list[str] | None,
    Option("--column", metavar="FIELD=COLUMN", help="Read a field from a column of another name."),
]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="The encoding of the data's label files, such as cp1250.")
]


def parse_columns(columns: list[str] | None) -> dict[str, str]:
    if any("=" not in entry for entry in columns or []):
        raise InputError("--column takes FIELD=COLUMN, such as family_name=Nachname.")
    return dict(entry.split("=", 1) for entry in columns or [])
