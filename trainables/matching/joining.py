"""Finds the values that are whole words only together with another of one person's, as in ILKABRANDL."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from more_itertools import map_reduce

from trainables.matching.edges import LONG, Occurrence, is_whole


def joined(
    occurrences: Sequence[Occurrence], owners_of: Callable[[str], set[str]]
) -> dict[Occurrence, set[str]]:
    """Return those occurrences, each with the people for whom it counts."""
    starts, ends = {each.start for each in occurrences}, {each.end for each in occurrences}
    touching = (each for each in occurrences if each.amid_text or each.end in starts or each.start in ends)
    loose = {each for each in touching if not is_whole(each)}
    if not loose:
        return {}
    by_value = map_reduce(occurrences, lambda each: each.value)
    values_of = defaultdict(list)  # by person
    for value in by_value:
        for id_ in owners_of(value):
            values_of[id_].append(value)
    found = defaultdict(set)
    for id_, values in values_of.items():
        if len(values) > 1:
            for each in loose.intersection(_standing([each for value in values for each in by_value[value]])):
                found[each].add(id_)
    return found


def _standing(occurrences: Sequence[Occurrence]) -> list[Occurrence]:
    """Return those of one person's occurrences that are whole words, alone or joined."""
    ends: dict[int, set[str]] = defaultdict(set)
    starts: dict[int, set[str]] = defaultdict(set)
    opened, closed = set(), set()
    # Beside another of the person's values, a single character is a name wherever the two stand.
    at_start = {each.start for each in occurrences if each.amid_text or each.opens}
    at_end = {each.end for each in occurrences if each.amid_text or each.closes}
    for each in sorted(occurrences, key=lambda each: each.start):
        if each.opens or ends[each.start] - {each.value} or (each.amid_text and each.end in at_start):
            opened.add(each)
            ends[each.end].add(each.value)
    for each in sorted(occurrences, key=lambda each: -each.end):
        ends_full_name = each.inflected and ends[each.start] - {each.value}
        if ends_full_name:
            closed.add(each)
        if each.closes or starts[each.end] - {each.value} or (each.amid_text and each.start in at_end):
            closed.add(each)
            starts[each.start].add(each.value)
    whole = opened & closed
    # So it is in an answer that also gives their number.
    is_certain = any(each.end - each.start >= LONG - 2 for each in whole)
    return [each for each in occurrences if each in whole or (each.amid_text and is_certain)]
