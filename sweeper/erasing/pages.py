"""The evidence as pages: one for everyone, and one for each person that can be handed over."""

import re
from collections.abc import Sequence
from typing import Any

import jinja2

from sweeper.erasing.threats import READINGS
from sweeper.erasing.words import is_repeated, outcome

Json = dict[str, Any]
_PAGES = jinja2.Environment(
    loader=jinja2.PackageLoader("sweeper.erasing"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)
_PAGES.tests["repeated"] = is_repeated
_PAGES.globals["readings"] = READINGS


def summary_page(evidence: Json) -> str:
    return _PAGES.get_template("summary.html").render(evidence=evidence, outcome=outcome(evidence))


def person_page(evidence: Json, id_: str, reference: str, opened: str) -> str:
    """Return a page that names nobody else, and has nobody else's result or reference."""
    (person,) = (each for each in evidence["people"] if each["id"] == id_)
    others = [each["id"] for each in evidence["people"] if each is not person]
    limits = [_without_ids(limit, others) for limit in evidence["limits"]]
    own = evidence | {"people": [person], "limits": limits, "reference": reference, "opened": opened}
    return _PAGES.get_template("person.html").render(evidence=own, person=person)


def _without_ids(sentence: str, ids: Sequence[str]) -> str:
    """Replace the ids that a sentence lists. One that is a mere word or number counts only before a comma or stop."""
    for id_ in sorted((id_ for id_ in ids if id_ in sentence), key=len, reverse=True):
        end = r"(?=[,.:;](?!\w))" if id_.isalpha() or id_.isdigit() else r"(?![\w-])"
        sentence = re.sub(rf"(?<![\w-]){re.escape(id_)}{end}", "someone else", sentence)
    return re.sub("someone else(, someone else)+", "other people", sentence)
