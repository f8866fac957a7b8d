from trainables.benchmarks.idunlearn import IDUnlearn


class AttributesOnly(IDUnlearn):
    name = "attributes-only"

    leak_metrics: list[str] = ["forget_AA"]  # noqa: RUF012
    retrain: bool = False
