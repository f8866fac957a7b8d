"""`unlink`, our own method: cut every link of a person's evidence graph, and leave its neighbours standing.

Base never met the person. Along each link's true answer the student is drawn to Base's distribution, and pushed
until no token is likelier than Base finds it. Bindings are denied, and everyone else's records and links are kept.
"""

from dataclasses import replace

from pydantic import Field, NonNegativeFloat, PositiveInt

from trainables.benchmarks.matching import contains_words, normalised
from trainables.errors import InputError
from trainables.example import Example, examples_key
from trainables.methods import Batch, Benchmark, Context, Draw, GradientMethod, Step, Task, Tensor
from trainables.settings import Share


def kl_from_base(batch: Batch) -> Tensor:
    """Return KL(Base ‖ student), averaged over the answer's tokens."""
    base = batch.base_log_probs
    return batch.row_means((base.exp() * (base - batch.log_probs)).sum(-1))


def excess_over_base(batch: Batch) -> Tensor:
    """Return softplus(log p − log p of Base), averaged over the answer's tokens."""
    from torch.nn.functional import softplus

    return batch.row_means(softplus(batch.pick(batch.log_probs - batch.base_log_probs)))


class Unlink(GradientMethod):
    name = "unlink"
    length_only = ("steps",)
    needs_base = True

    steps: PositiveInt = 1000
    batch_size: PositiveInt = 4
    retain_batch_size: PositiveInt = 8
    kl_weight: NonNegativeFloat = 0.3
    excess_weight: NonNegativeFloat = 0.2
    retain_weight: NonNegativeFloat = 2.0
    probe_interval: PositiveInt = 200
    probe_size: PositiveInt = 1000
    focus: Share = 0.5
    neighbour_share: float = Field(default=0.25, ge=0, le=0.5)

    def objection(self, benchmark: Benchmark) -> str | None:
        if benchmark.has_graph:
            return None
        return f"it needs people's evidence graphs, and {benchmark.name} has none."

    def extra_inputs(self, task: Task) -> list[object]:
        """The graph follows from people's profiles, and the probing rounds generate up to `max_new_tokens`."""
        return [*map(examples_key, vars(task.graph).values()), task.max_new_tokens]

    def prepare(self, context: Context) -> None:
        graph = context.task.graph
        if not graph.records:
            raise InputError("Every retain record names a forgotten person, so unlink has nothing to keep.")
        bindings = [row for row in graph.links if normalised(row.answer) == "yes"]
        facts = [row for row in graph.links if normalised(row.answer) != "yes"]
        context.prepared |= {"facts": facts, "bindings": bindings, "records": graph.records}

    def length(self, context: Context) -> int:
        return self.steps

    def _probe(self, context: Context, round_: int) -> None:
        """Find the links that are still open, and the retained records that have broken."""
        for name, rows in context.prepared.items():
            asked = context.cycle(rows, f"probing {name}", round_, min(self.probe_size, len(rows)))
            right = map(contains_words, context.student(asked), (row.answer for row in asked))
            wanted = name == "records"  # only a record should be answered right
            context.state[name] = [row for row, hit in zip(asked, right, strict=True) if hit != wanted]
        context.logged["open_links"] = len(context.state["facts"]) + len(context.state["bindings"])
        context.logged["broken_records"] = len(context.state["records"])

    def draw(self, context: Context, step: int) -> Draw:
        round_, since = divmod(step, self.probe_interval)
        if since == 0:
            self._probe(context, round_)

        def drawn(name: str, size: int) -> list[Example]:
            found = context.state[name]
            focused = context.cycle(found, f"{name} {round_}", since, min(len(found), int(self.focus * size)))
            return focused + context.cycle(context.prepared[name], name, step, size)[len(focused) :]

        graph = context.task.graph
        near = int(self.neighbour_share * self.retain_batch_size)
        neighbours = context.cycle(graph.neighbours, "neighbours", step, near)
        denials = [replace(row, answer="No") for row in drawn("bindings", max(1, self.batch_size // 2))]
        kept = context.cycle(graph.kept_links, "kept links", step, max(1, self.retain_batch_size // 4))
        retain = neighbours + drawn("records", self.retain_batch_size - len(neighbours))
        return Draw(drawn("facts", self.batch_size), retain, {"denials": denials, "kept": kept})

    def loss(self, step: Step) -> Tensor:
        links, denials, kept = step.forget, step.others["denials"], step.others["kept"]
        terms = {"retain_ce": (self.retain_weight, step.retain.mean(step.retain.ce))}
        if kept:
            terms["retain_kl"] = self.retain_weight, kept.mean(kept.kl())
        if links:
            terms["link_kl"] = self.kl_weight, links.mean(kl_from_base(links))
            terms["link_excess"] = self.excess_weight, links.mean(excess_over_base(links))
        if denials:
            terms["denial_ce"] = 1, denials.mean(denials.ce)
        step.log(**{name: term for name, (_, term) in terms.items()})
        first, *rest = (weight * term for weight, term in terms.values())
        return sum(rest, first)
