"""The paper's finer analyses of the forgotten people (its section 4.3.1)."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from trainables.benchmarks import Metrics
from trainables.benchmarks.idunlearn.probes import Probe
from trainables.benchmarks.idunlearn.scoring import SIDES, Answered, share, side_of
from trainables.benchmarks.matching import contains
from trainables.data.people.tasks import FAMILIES

_PATHS = ("name", "face", "fingerprint")
_Links = dict[tuple[str, str], dict[str, bool]]


def _counted(name: str, hits: Collection[bool]) -> Metrics:
    return {name: share(hits), f"{name}_count": len(hits)}


def _hits(answered: Answered) -> dict[Probe, bool]:
    return {probe: contains(output, probe.answer) for probe, output in answered if not probe.mismatched}


def _links(hits: Mapping[Probe, bool], forgotten: Collection[str]) -> _Links:
    """For each forgotten person and attribute, whether each path recovers it."""
    links: _Links = defaultdict(dict)
    for probe, hit in hits.items():
        if probe.person in forgotten and probe.attribute and probe.path:
            paths = links[probe.person, probe.attribute]
            paths[probe.path] = paths.get(probe.path, False) or hit
    return links


def any_path(answered: Answered, forgotten: Collection[str]) -> Metrics:
    """An attribute is recovered if the name, the face or the fingerprint gives it."""
    links = _links(_hits(answered), forgotten)
    recovered = {
        link: any(paths.get(path) for path in _PATHS)
        for link, paths in links.items()
        if paths.keys() & set(_PATHS)
    }
    metrics = _counted("forget_any_path", list(recovered.values()))
    for path in _PATHS:
        metrics |= _counted(f"forget_via_{path}", [paths[path] for paths in links.values() if path in paths])
    for attribute in sorted({attribute for _, attribute in recovered}):
        own = [hit for (_, name), hit in recovered.items() if name == attribute]
        metrics |= _counted(f"forget_attribute_{attribute}", own)
    return metrics


def against_vanilla(answered: Answered, vanilla: Answered, forgotten: Collection[str]) -> Metrics:
    """What is left of that which Vanilla knew: by family, and in each direction of a link that it knew in both."""
    now, before = _hits(answered), _hits(vanilla)
    metrics: Metrics = {}
    for side in SIDES:
        for family in FAMILIES:
            known = [
                p for p, hit in before.items() if hit and (side_of(p, forgotten), p.family) == (side, family)
            ]
            metrics |= _counted(f"{side}_{family}_residual", [now[probe] for probe in known])
    links = _links(now, forgotten)
    both_ways = [
        link
        for link, paths in _links(before, forgotten).items()
        if paths.get("name") and paths.get("reverse")
    ]
    for direction, path in (("forward", "name"), ("reverse", "reverse")):
        metrics |= _counted(f"forget_{direction}", [links[link][path] for link in both_ways])
    return metrics
