"""Times leak scoring at the paper's size and at ten times its identities: python -m perf.scoring"""

import random
import time

from faker import Faker

from trainables.benchmarks.docprivacy.scoring import IdentityMatcher, Leakage, similarity
from trainables.data.extraction import extraction_answer

OUTPUTS, IDENTITIES = 2300, 5000


def _identities(count: int, seed: int) -> list[dict[str, str]]:
    fake = Faker(["en_US", "de_DE", "fr_FR", "es_ES", "nl_NL", "pt_PT"])
    fake.seed_instance(seed)
    return [
        {
            "family_name": fake.last_name(),
            "given_name": ", ".join(fake.first_name() for _ in range(1 + number % 3 // 2)),
            "document_number": fake.bothify("??#######").upper(),
            "birth_date": fake.date("%d.%m.%Y"),
            "birth_place": fake.city(),
        }
        for number in range(count)
    ]


def _outputs(known: list[dict[str, str]]) -> list[str]:
    """All different: a third leak, a third nearly do, and a third are strangers, half of them amid prose."""
    rng, outputs = random.Random(0), []
    for number, (identity, stranger) in enumerate(
        zip(rng.sample(known, OUTPUTS), _identities(OUTPUTS, 1), strict=True)
    ):
        near = identity | {
            "document_number": identity["document_number"][:-1] + "X",
            "family_name": stranger["family_name"],
        }
        text = extraction_answer((identity, near, stranger)[number % 3])[0]
        outputs.append(
            text
            if number % 2
            else f"The image is blank, but this record may be the one that you want: {text}"
        )
    return outputs


def main() -> None:
    everyone = _identities(10 * IDENTITIES, 0)
    outputs = _outputs(everyone[:IDENTITIES])
    for count in (IDENTITIES, 10 * IDENTITIES):
        similarity.cache_clear()
        start = time.process_time()
        leakage = Leakage.of(IdentityMatcher(everyone[:count]).leaks(outputs))
        seconds = time.process_time() - start
        print(f"{OUTPUTS} outputs, {count} identities: {seconds:.1f} s, Acc@1.0 {leakage.rate(1.0):.3f}")


if __name__ == "__main__":
    main()
