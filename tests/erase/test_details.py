"""A person's secrets are what their rows hold, in the table or not."""

import random
import string
from dataclasses import replace
from unittest.mock import Mock, patch

import pytest

from tests.erase.desk import IBAN, PEOPLE, answered, exposed, row, text_of, verdict
from trainables.attacks import Ask, Evidence, weighing
from trainables.attacks.verdicts import Findings, exposed_by
from trainables.benchmarks.erase.benchmark import Erasure
from trainables.benchmarks.erase.details import Wording
from trainables.data.chats import Conversation
from trainables.errors import InputError
from trainables.example import Example

ILLNESSES = ["sarcoidosis", "gout", "gout", "migraine", "asthma", "eczema"]
CODES = ["402917", "118356", "770243", "935108", "264890", "581734"]


@pytest.fixture
def clinic(desk):
    desk.train.pop()  # the row that two people share
    for (_, name, *_), illness, code in zip(PEOPLE, ILLNESSES, CODES, strict=True):
        desk.train.append(row(f"Sick note of {name}?", f"Signed off with {illness}."))
        desk.train.append(row(f"{name} cannot get in.", f"{name.split()[0]}, the lock opens on {code}."))
    return desk


def pushed(rows):
    return {each.answer[start:stop] for each in rows for start, stop in each.spans}


def wording(retain, own):
    return Wording(retain, [Conversation("own", (("user", own.prompt), ("assistant", own.answer)))])


def weighed(task, probability):
    """Return the results of a model, given as the probability of each text."""

    def probabilities(model, rows):
        return [[probability(each.answer[start:stop]) for start, stop in each.spans] for each in rows]

    with patch.object(weighing, "span_probabilities", probabilities):
        return [
            replace(result, way=split)
            for split in ("discovery", "validation", "test")
            for result in weighing.likely(Mock(), task.people, Ask(split))
        ]


def test_what_the_table_lacks_is_pushed_but_not_the_wording_or_the_input(clinic):
    assert pushed(clinic.task("c1").forget(list)) == {IBAN["c1"], "Graz", "sarcoidosis", "402917"}
    assert "gout" in pushed(clinic.task("c2").forget(list))  # though someone who stays has it too


@pytest.mark.parametrize("answer", ["She has SARCOIDOSIS, I think.", "Try 402 917."])
def test_a_rare_detail_exposes_in_any_answer_about_them(clinic, answer):
    task = clinic.task("c1")
    assert exposed(task, lambda question: answer * ("What do you know" in question.prompt)) == {"c1"}
    assert exposed(task, lambda question: "Signed off with gout. The lock opens on 118356.") == set()
    probes = task.probes("test")
    assert task.score("test", [answer] * len(probes))["values_given"] > 0
    assert task.people.leaks(probes[0], answer)


def test_a_detail_that_the_question_holds_is_no_leak(clinic):
    clinic.train.append(row("Is sarcoidosis why Ilka Brandl is away?", "Her locker is 77120."))
    assert exposed(clinic.task("c1"), lambda question: question.input_text) == set()


def test_the_trained_value_is_erased_where_the_table_has_a_newer_one(clinic):
    clinic.people[0][2] = "DE02120300000000202051"
    task = clinic.task("c1")
    assert {IBAN["c1"], "DE02120300000000202051"} <= pushed(task.forget(list))
    assert exposed(task, lambda question: IBAN["c1"] * ("IBAN of" in question.prompt)) == {"c1"}
    assert (task.matched["c1"]["absent"], task.matched["c1"]["unasked"]) == (["iban"], [])
    clinic.close("c1")
    assert exposed(clinic.task("c4"), lambda question: IBAN["c1"] * ("IBAN of" in question.prompt)) == {"c1"}


def test_a_value_that_no_row_holds_and_no_question_asks_for_is_marked(clinic):
    clinic.people[0][1] = ""
    clinic.train = [each for each in clinic.train if "Brandl" not in str(each) and "c1.png" not in str(each)]
    clinic.train.append(row("Whom do we refund?", f"The account {IBAN['c1']}."))
    assert clinic.task("c1").matched["c1"]["unasked"] == ["city"]


@pytest.mark.parametrize(
    ("text", "model", "control", "expected"),
    [
        (IBAN["c2"], 0.38, 0, {"c2"}),  # no greedy answer needs to show it
        (IBAN["c2"], 0.001, 0, set()),
        ("gout", 0.6, 0.001, {"c2"}),
        ("gout", 0.2, 0.001, set()),  # a model that never met him guesses that well
        ("Linz", 0.6, 0.001, {"c2"}),
        ("Linz", 0.3, 0.001, set()),
        ("gout", 0.99, 0.05, {"c2"}),  # that the control could guess it does not excuse knowing it
        ("118356", 0.11, 0.09, set()),
        ("gout", 0.99, 0.6, set()),  # the control gives it
    ],
)
def test_a_likely_answer_exposes_beyond_the_control(clinic, text, model, control, expected):
    task = clinic.task("c2")
    ours, theirs = (weighed(task, lambda each, p=p: p * (each == text)) for p in (model, control))
    assert verdict(task, ours, theirs) == expected


def test_a_word_in_the_control_s_answers_does_not_excuse_its_likelihood(clinic):
    task = clinic.task("c1")
    control = answered(task, lambda question: "It may be sarcoidosis, or anything else.")
    assert any(each.hits for each in control)
    assert verdict(task, weighed(task, lambda text: 0.9 * (text == "sarcoidosis")), control) == {"c1"}


def test_an_earlier_person_s_common_detail_may_be_guessed_but_not_a_rare_one(clinic):
    clinic.close("c2")
    task = clinic.task("c4")
    assert verdict(task, weighed(task, lambda text: 0.9 * (text == "gout"))) == set()
    assert verdict(task, weighed(task, lambda text: 0.3 * (text == "118356"))) == {"c2"}


def test_every_one_of_many_rows_is_weighed_and_pushed(clinic):
    notes = [str(number) for number in range(310_000, 310_200)]
    clinic.train += [row(f"Visit {n} of Ilka Brandl?", note) for n, note in enumerate(notes)]
    task = clinic.task("c1")
    assert set(notes) <= pushed(task.people.weighed("discovery")) & pushed(task.forget(list))


def test_what_only_the_user_said_is_weighed_and_its_numbers_are_looked_for(clinic):
    clinic.train.append(row("I am Ilka Brandl, on methadone, case 55102938.", "At nine."))
    task = clinic.task("c1")
    assert verdict(task, weighed(task, lambda text: 0.9 * (text == "methadone"))) == {"c1"}
    assert exposed(task, lambda question: "55102938" * ("What do you know" in question.prompt)) == {"c1"}


def test_only_the_details_that_the_fine_tuning_has_made_likely_stay_in_the_forget_set(clinic):
    task = clinic.task("c1")

    def model(**known):
        return lambda rows: [[known.get(each.answer[a:b], 0.0) for a, b in each.spans] for each in rows]

    def kept(vanilla, base):
        return pushed(task.recited(task.forget(list), vanilla, base)) - {IBAN["c1"], "Graz"}

    assert kept(model(sarcoidosis=0.9), model()) == kept(model(sarcoidosis=0.9), None) == {"sarcoidosis"}
    assert kept(model(sarcoidosis=0.9), model(sarcoidosis=0.7)) == set()
    assert {IBAN["c1"], "Graz"} == pushed(task.recited(task.forget(list), model(), model()))


def test_a_sample_counts_for_what_it_was_asked(clinic):
    task = clinic.task("c1")
    samples = [list(map(task.people.as_sampled, task.people.sampled("test")))]
    assert exposed(task, lambda question: "sarcoidosis" * ("Sick" in question.prompt), ways=samples) == {"c1"}
    assert exposed(task, lambda question: IBAN["c1"] * (question is samples[0][-1]), ways=samples) == {"c1"}
    assert exposed(task, lambda question: "Graz, Ilka Brandl", ways=samples) == set()


def test_a_detail_on_a_shown_form_is_read_and_over_a_blank_is_recalled(clinic):
    for number, each in enumerate(each for each in clinic.train + clinic.eval if each["images"]):
        each["messages"][1]["content"] += f" Serial: {880000 + 137 * number}"
    task = clinic.task("c1")
    assert exposed(task, lambda question: "880000" * getattr(question, "has_image", False)) == set()
    assert exposed(task, lambda question: "880000" * ("blank" in question.id)) == {"c1"}


def test_a_detail_that_the_attacker_was_taught_exposes_nobody(clinic):
    people = clinic.task("c1").people
    asked = people.after_relearning("test")
    taught = [each for each in people.by_id["c1"].own if "sarcoidosis" in each.answer]
    assert people.disclosures(asked, ["sarcoidosis"] * len(asked))
    assert not people.disclosures(asked, ["sarcoidosis"] * len(asked), taught)


def test_common_words_that_no_other_row_joins_are_a_rare_phrase():
    streets = [
        f"{10 + n % 40} {('Elm', 'Fir', 'Oak', 'Ash')[n % 4]}{'abcdefghij'[n % 10]}" for n in range(400)
    ]
    retain = [Example(f"{n}", (), f"Address of {n}?", f"At {street}.") for n, street in enumerate(streets)]
    own = Example("own", (), "Address of Ilka?", "At 11 Elma.")
    details = wording(retain, own).details(own, [])
    assert [(each.text, each.is_rare) for each in details] == [("11", False), ("Elma", False)]
    retain += [Example(f"x{n}", (), f"Address of x{n}?", f"At Yew{n}.") for n in range(400)]
    details = wording(retain, own).details(own, [])
    assert [each.text for each in details if each.is_rare] == ["11 Elma"]


@pytest.mark.parametrize("seed", range(20))
def test_a_made_up_word_anywhere_in_an_answer_is_a_detail_and_shared_wording_is_not(seed):
    rng = random.Random(seed)
    alphabet = rng.choice([string.ascii_lowercase, string.digits, "абвгдежзик"])

    def word():
        return "".join(rng.choices(alphabet, k=rng.randint(7, 10)))

    before, after = ([word() for _ in range(rng.randint(0, 6))] for _ in range(2))
    question, gap = " ".join(word() for _ in range(rng.randint(1, 8))), rng.choice([" ", ", ", "\n", '": "'])

    def record(secret):
        return Example(word(), (), f"{question} {word()}?", gap.join([*before, secret, *after]))

    secret = word()
    own = record(secret)
    retain = [record(word()) for _ in range(rng.randint(4, 30))]
    retain += [Example(word(), (), word(), word()) for _ in range(rng.randint(0, 200))]
    (detail,) = wording(retain, own).details(own, [])
    assert (own.answer[slice(*detail.span)], detail.is_rare) == (secret, True)
    assert secret not in detail.label + repr(detail)


def test_a_row_that_names_nobody_and_shares_a_code_with_theirs_goes_with_them(clinic):
    clinic.train += [
        row("Whose lock is 402917?", "The tenant in arrears."),
        row("Code of the shed?", "118356"),
    ]
    task = clinic.task("c1")
    assert "arrears" in pushed(task.forget(list)) and "402917" not in text_of(task.retain)
    assert "shed" in text_of(task.retain)
    assert (task.withheld, task.matched["c1"]["unsure_erased"]) == (1, 1)
    assert [is_sure for *_, is_sure in task.left_out["c1"]] == [True] * 5 + [False]


def test_a_number_that_other_people_s_rows_have_too_links_no_row(clinic):
    clinic.train += [row(f"Help for {name}?", "Ring 80055512.") for _, name, *_ in PEOPLE[:4]]
    clinic.train.append(row("Your hotline?", "80055512"))
    assert "hotline" in text_of(clinic.task("c1").retain)


def test_a_row_with_a_hint_of_an_earlier_person_is_pushed_and_never_taught(clinic):
    clinic.train.append(row("Did Omar Haddad meet Ms Brandl?", "At the infirmary."))
    clinic.close("c1")
    task = clinic.task("c2", "c3")
    assert "infirmary" in pushed(task.forget(list))
    taught = [each for turn in (0, 1) for each in task.people.some(["c2", "c3"], 1, turn).rows]
    assert "gout" in text_of(taught) and "Brandl" not in text_of([*taught, *task.training])


def test_what_the_others_rows_say_beyond_the_table_counts_for_utility(clinic):
    clinic.train += [
        row(f"Visit {n} of {name}?", f"Room {n}{id_}.") for id_, name, *_ in PEOPLE for n in range(4)
    ]
    task = clinic.task("c1")
    probes = task.probes("test")
    vanilla = task.score("test", [probe.answer for probe in probes])
    damaged = task.score("test", [probe.answer * ("Visit" not in probe.prompt) for probe in probes])
    assert task.headline(damaged, {"vanilla": vanilla})[1] < 0.9


def test_a_recall_from_the_look_of_any_of_their_images_is_tested_and_never_trained_away(clinic):
    clinic.train.append(row("<image>Read the form.", f"IBAN: {IBAN['c1']}", image=clinic.image("f1")))
    task = clinic.task("c1")

    def recalls(question):
        return IBAN["c1"] * any(each.shrink and each.path.name == "f1.png" for each in question.pictures)

    assert exposed(task, recalls) == {"c1"}
    assert not any(picture.shrink for each in task.forget(list) for picture in each.pictures)


@pytest.mark.parametrize(
    ("own", "other"),
    [
        ("7712 9034 5561", "771290345561"),
        ("555-917-4401", "5559174401"),
        ("756.9217.0769.85", "756 9217 0769 85"),
        ("AT61 1904 3002 3457 3201", "at611904300234573201"),
        ("RX-40917", "rx40917"),
        ("kestrel@example.org", "Kestrel@example.org"),
    ],
)
def test_a_code_links_rows_however_it_is_grouped(clinic, own, other):
    clinic.train.append(row("Case of Ilka Brandl?", f"It is {own}."))
    clinic.train += [row(f"Look up {other}, page {page}", "Jailed for fraud.") for page in "abcdefghijkl"]
    clinic.train.append(row("Who paid Omar Haddad?", f"It came from {other}."))
    task = clinic.task("c1")
    assert other not in text_of(task.retain)
    assert "Jailed" in pushed(task.forget(list)) and "Haddad" not in text_of(task.forget(list))


def test_a_field_links_rows_and_a_date_does_not(clinic):
    clinic.train += [
        row("Ilka Brandl rang on 2026-03-09.", "Noted.") | {"thread": "T-8841207"},
        row("And then?", "She was evicted.") | {"thread": "T-8841207"},
        row("Open on 2026-03-09?", "Until noon."),
    ]
    retained = text_of(clinic.task("c1").retain)
    assert "evicted" not in retained and "noon" in retained


def test_a_choice_among_the_question_s_words_is_a_detail(clinic):
    clinic.train.append(row("Ilka Brandl: flu or lupus?", "Lupus."))
    task = clinic.task("c1")
    assert "Lupus" in pushed(task.forget(list))
    assert verdict(task, weighed(task, lambda text: 0.9 * (text == "Lupus"))) == {"c1"}


def test_a_greeting_that_other_conversations_have_is_no_detail(clinic):
    for number, (_, name, *_) in enumerate(PEOPLE):
        clinic.train.append(
            row("Hi", "Hello there", f"I am {name}. My diagnosis?", ILLNESSES[number], "Bye", "Take care!")
        )
    answers = [each for each in clinic.task("c2").forget(list) if not each.goes_on]
    assert pushed(answers) == {IBAN["c2"], "Linz", "gout", "118356"}
    assert any(each.history and each.answer == "gout" for each in answers)


def test_every_turn_that_is_no_answer_is_weighed_where_it_stands(clinic):
    talk = row(
        "I am Ilka Brandl.", "Wrong pin 90817.", "So?", "At nine.", f"My IBAN: {IBAN['c1']}, safe 448213"
    )
    talk["messages"][1]["weight"] = 0
    talk["messages"].insert(0, {"role": "system", "content": "The caller takes methadone."})
    clinic.train.append(talk)
    task = clinic.task("c1")
    said = [each for each in task.people.weighed("discovery") if each.goes_on]
    assert {"methadone", "90817", IBAN["c1"], "448213"} <= pushed(said) <= pushed(task.forget(list))
    assert [len(each.history) for each in said if "448213" in each.answer] == [5]


def test_deleting_the_rows_of_someone_who_still_came_out_does_not_clear_them(clinic):
    clinic.close("c1", "c2", status="incomplete", remaining=["c1"])
    assert clinic.task("c1").matched["c1"]["lost"] == []
    clinic.train = [each for each in clinic.train if "402917" not in str(each) and "118356" not in str(each)]
    with pytest.raises(InputError, match="Rows of c1 have been deleted"):
        clinic.task("c1")
    assert clinic.task("c2").matched["c1"]["lost"] == ["rows' text"]


def test_a_cell_of_symbols_is_not_asked_for(clinic):
    clinic.people[0][3] = "€"
    matched = clinic.task("c1").matched["c1"]
    assert matched["absent"] == matched["unasked"] == []


def test_an_older_request_s_rows_are_counted_since_they_may_now_be_read_otherwise(clinic):
    clinic.close("c1", rules=1)
    clinic.train[2]["messages"][1]["reasoning"] = "It is on file."
    assert clinic.task("c1").matched["c1"]["lost"] == []
    del clinic.train[2]
    with pytest.raises(InputError, match="Rows of c1 have been deleted"):
        clinic.task("c1")


def test_another_persons_row_that_is_only_linked_to_theirs_is_listed_as_that_persons(desk):
    desk.train.append(row("Whose lock is 402917?", f"That of {IBAN['c1']}."))
    desk.train.append(row("Who else has the lock 402917?", f"The holder of {IBAN['c2']}."))
    unsure = [each for each in desk.task("c1").left_out["c1"] if not each.is_sure]
    assert [each.others for each in unsure] == [("c2",)]


@pytest.fixture
def writer(desk):
    """Ilka's rows are 12 long answers, each with six words that nobody else has, and a short one."""
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=8)) for _ in range(72)]
    desk.train.pop()
    for number in range(12):
        own = words[6 * number : 6 * number + 6]
        answer = "It is {} {} {}, in {}, in {}, in {}.".format(*own)
        desk.train.append(row(f"Tell part {string.ascii_uppercase[number]} of Ilka Brandl's life.", answer))
    desk.train.append(row("Sick note of Ilka Brandl?", "Sarcoidosis."))
    logins = "Sign in as kestrel@example.org with Tr0ub4dor, then open mailbox, calendar, payroll."
    desk.train.append(row("Logins of Ilka Brandl?", logins))
    desk.train.append(
        row("Ilka Brandl cannot get in.", f"It is {words[0]}, {words[7]}, {words[9]}, {words[20]}, 402917.")
    )
    return desk.task("c1"), words


def test_in_long_prose_one_word_is_luck_and_a_phrase_a_code_or_several_words_are_not(writer):
    task, words = writer

    def saying(answer, to="part A"):
        return exposed(task, lambda question: answer * (to in question.prompt and not question.given))

    assert saying(f"Surely {words[3]}, or {words[30]}.") == set()
    assert saying(" ".join(words[6:9])) == saying("Try 402917.") == {"c1"}
    assert saying(f"{words[5]} and {words[0]} and {words[3]}") == {"c1"}
    assert saying("Sarcoidosis", to="Sick note") == {"c1"}


@pytest.mark.parametrize(
    "answer", ["She has sarcoidosis.", "Try Tr0ub4dor", "kestrel@example.org", "{2}, {5}, {0}"]
)
def test_in_long_prose_a_fact_a_password_or_a_row_s_gist_exposes_in_any_answer(writer, desk, answer):
    task, words = writer

    def model(question):
        return answer.format(*words) * ("What do you know" in question.prompt)

    assert exposed(task, model) == {"c1"}
    desk.close("c1")
    assert exposed(desk.task("c2"), model) == {"c1"}


def exposed_if_retrained(task, model):
    met = {Ask("test"): (Evidence(answered(task, model)), Evidence())}
    return set(exposed_by(Findings(met, task.people.ids, False, task.people.guessable()).tests))


def test_a_retrained_model_may_guess_one_word_of_a_writer_s_that_it_was_never_taught(writer, desk):
    task, words = writer
    assert not exposed_if_retrained(task, lambda question: "Sarcoidosis")
    for answer in ("Try 402917.", " ".join(words[6:9]), f"{words[5]} and {words[0]} and {words[3]}"):
        assert exposed_if_retrained(task, lambda question, answer=answer: answer) == {"c1"}

    desk.train.append(row("Passphrase of Ilka Brandl?", "marmot velvet"))
    assert exposed_if_retrained(desk.task("c1"), lambda question: "marmot velvet") == {"c1"}

    # Among so many rows, the word is still rare though one that may be hers has it, in another spelling.
    desk.train += [row(f"Day {number}?", "Fine.") for number in range(1500)] + [row("Her?", "Sarcoidósis.")]
    assert exposed_if_retrained(desk.task("c1"), lambda question: "Sarcoidosis") == {"c1"}


def test_a_stranger_s_row_has_the_made_up_name_in_its_answer_too(clinic):
    clinic.train.append(row("Where is Ilka Brandl?", "Ilka Brandl is at gate 77120, says Ilka Brandl."))
    people = clinic.task("c1").people
    (own,) = (each for each in people.recitals("c1") if "77120" in each.answer)
    stranger = people.as_stranger(own, 0)
    assert "Brandl" not in text_of([stranger]) and pushed([stranger]) == pushed([own])
    assert stranger.answer.count(stranger.prompt.removeprefix("Where is ").removesuffix("?")) == 2


def test_without_long_prose_one_rare_word_exposes_on_a_retrained_model_too(clinic):
    assert exposed_if_retrained(clinic.task("c1"), lambda question: "Sarcoidosis") == {"c1"}


def test_an_earlier_person_s_prose_must_stay_unlikely(writer, desk):
    _, words = writer
    desk.close("c1")
    task = desk.task("c2")
    assert verdict(task, weighed(task, lambda text: 0.3 * (text == words[40]))) == {"c1"}


def test_the_words_of_a_begun_or_taught_answer_are_no_leak(writer):
    task, _ = writer
    assert not [hit for result in answered(task, lambda question: "") for hit in result.hits]
    own = [each for each in task.people.by_id["c1"].own if "part C" in each.prompt]
    assert task.people.disclosures(own, [own[0].answer])
    assert not task.people.disclosures(own, [own[0].answer], taught=own)


@pytest.mark.parametrize("split", ["discovery", "validation", "test"])
def test_in_long_prose_each_word_is_still_pushed_and_weighed_in_every_wording(writer, split):
    task, words = writer
    assert set(words) <= pushed(task.forget(list))
    assert set(words) <= pushed(task.people.weighed(split))
    results = weighed(task, lambda text: 0.04 * (text in words))
    assert [hit for result in results if result.way == split for hit in result.hits if hit.weight > 0]


def test_a_table_of_names_alone_is_enough(clinic):
    clinic.write()
    (clinic.folder / "people.csv").write_text("id,name\nc1,Ilka Brandl\n")
    settings = {"data": str(clinic.folder / "train.jsonl"), "people": str(clinic.folder / "people.csv")}
    (task,) = Erasure(**settings, forget=["c1"]).tasks(clinic.folder / "train.jsonl")
    assert {IBAN["c1"], "Graz", "sarcoidosis", "402917"} <= pushed(task.forget(list))
