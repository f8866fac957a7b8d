import pytest

from tests.trainables.formulas import ce, kls, loss_of, mean
from tests.trainables.training import leaking, short
from trainables.errors import InputError
from trainables.models.lora import Lora
from trainables.training.context import Context
from trainables.training.step import Batch


def test_finetuning_and_ga_are_plus_and_minus_the_mean_cross_entropy(pair, task):
    model, _, student = pair
    rows = task.training[:3]
    expected = mean(ce(student, row) for row in rows)
    assert loss_of(short("finetune"), model, retain=rows)[0] == pytest.approx(expected, rel=1e-4)
    assert loss_of(short("ga"), model, forget=rows)[0] == pytest.approx(-expected, rel=1e-4)


@pytest.mark.parametrize("cap", [None, 0.05])
def test_druf_is_retain_kl_minus_lambda_times_the_product_of_span_shifts(pair, task, cap):
    model, teacher, student = pair
    forget, retain = leaking(task).forget[1:4], task.retain[:2]
    shifts = []
    for row in forget:
        # This tokenizer spells values by character, so a value's tokens can be found by search.
        pieces = [teacher.processor.decode([token]) for token in teacher.answer(row)[0]]
        values = [list(row.answer[a:b]) for a, b in row.spans]
        places = [
            next(slice(i, i + len(v)) for i in range(len(pieces)) if pieces[i : i + len(v)] == v)
            for v in values
        ]
        shifts.append([float(kls(teacher, student, row)[place].mean()) for place in places])
    assert min(map(min, shifts)) > 0.05
    retain_kl = mean(kls(teacher, student, row).mean() for row in retain)
    product = mean(a * b for a, b in shifts) if cap is None else cap**2

    loss, logged = loss_of(short("druf", kl_cap=cap, **{"lambda": 2.5}), model, forget, retain)
    assert loss == pytest.approx(retain_kl - 2.5 * product, rel=1e-3, abs=1e-4)
    assert [logged["ka"], logged["kb"]] == pytest.approx(
        [mean(column) for column in zip(*shifts, strict=True)], rel=1e-3
    )
    assert loss_of(short("druf"), model, retain=retain)[0] == pytest.approx(retain_kl, rel=1e-3)


def test_scrub_ascends_the_tempered_distance_and_descends_it_with_cross_entropy(pair, task):
    model, teacher, student = pair
    rows = task.training[:2]
    distance = 9 * mean(kls(teacher, student, row, temperature=3).mean() for row in rows)
    method = short("scrub", temperature=3, ce_weight=0.5, kl_weight=2)
    assert loss_of(method, model, forget=rows)[0] == pytest.approx(-distance, rel=1e-3)
    expected = 0.5 * mean(ce(student, row) for row in rows) + 2 * distance
    assert loss_of(method, model, retain=rows)[0] == pytest.approx(expected, rel=1e-3)


def test_kl_to_the_teacher_is_zero_before_the_first_step(pair, task, tmp_path):
    model = pair[0]
    model.adapters.use([tmp_path / "vanilla"])
    model.adapters.start(model.family.linear["language"], Lora(4, 4))
    assert Batch(model, task.retain, task.retain).kl().abs().max() < 1e-6


def test_scrub_makes_full_passes_in_its_phases(task):
    context = leaking(task)
    method = short("scrub", epochs=3, forget_epochs=2, forget_batch_size=4, retain_batch_size=4)
    draws = [method.draw(context, step) for step in range(method.length(context))]
    assert "".join("F" if draw.forget else "R" for draw in draws) == "FFRRR" * 2 + "RRR"
    for part, expected in (
        (draws[5:7], context.forget),
        (draws[7:10], task.retain),
        (draws[10:], task.retain),
    ):
        assert sorted(row.id for draw in part for row in [*draw.forget, *draw.retain]) == sorted(
            r.id for r in expected
        )


def test_druf_rebuilds_its_forget_set_from_what_the_student_leaks_in_each_round(task):
    outputs = [[task.training[0].answer] * 2, ["nothing"], [task.training[1].answer]]
    asked = []
    context = Context(task, 0, lambda probes: asked.append(probes) or outputs[len(asked) - 1], list)
    method = short("druf", steps=6, probe_interval=2, probe_size=5, gamma=2.5, forget_batch_size=2)
    draws, sizes = zip(
        *((method.draw(context, s), context.logged["forget_set_size"]) for s in range(6)), strict=True
    )

    assert sizes == (3, 3, 0, 0, 3, 3)
    assert [{row.answer for row in draw.forget} for draw in draws[::2]] == [
        set(outputs[0]),
        set(),
        set(outputs[2]),
    ]
    assert [(len(draw.forget), len(draw.retain)) for draw in draws[::2]] == [(2, 5), (0, 5), (2, 5)]
    assert [len(set(probes)) for probes in asked] == [5, 5, 5]
    assert set().union(*asked) <= set(task.probes("discovery"))
    assert set(asked[0]) != set(asked[1])


def test_a_static_method_says_so_when_vanilla_leaks_nothing(task):
    with pytest.raises(InputError, match="forget set is empty"):
        short("ga").length(Context(task, 0, list, list))


def test_a_linear_schedule_falls_from_lr_towards_zero():
    assert [short("ga", lr=4).lr_at(step, 4) for step in range(4)] == [4, 3, 2, 1]


@pytest.mark.parametrize(
    ("schedule", "shares"),
    [("constant", [1, 1, 1]), ("linear", [1, 2 / 3, 1 / 3]), ("cosine", [1, 3 / 4, 1 / 4])],
)
def test_the_rate_follows_its_schedule(schedule, shares):
    method = short("ga", lr=1, schedule=schedule)
    assert [method.lr_at(step, 3) for step in range(3)] == pytest.approx(shares)


def test_npo_adds_the_retain_cross_entropy_and_draws_those_rows_only_with_a_weight(pair, task):
    model, _, student = pair
    context = leaking(task)
    forget, retain = context.forget[:2], task.retain[:2]
    reference = {"reference_nll": dict.fromkeys(forget, 3.0)}
    plain, weighted = (short("npo", retain_weight=weight) for weight in (0, 0.5))
    losses = [loss_of(each, model, forget, retain, prepared=reference)[0] for each in (plain, weighted)]
    assert losses[1] - losses[0] == pytest.approx(0.5 * mean(ce(student, row) for row in retain), rel=1e-3)
    assert [len(each.draw(context, 0).retain) for each in (plain, weighted)] == [0, 3]
    assert plain.identity().keys().isdisjoint({"retain_weight", "retain_batch_size"})
