"""The release's twelve task names, and how they map to the paper's four families and nine subtasks."""

from pathlib import Path

FAMILIES = ("AA", "IA", "IB", "IR")

# The mapping is ours. It gives the counts of the paper's table 5. "binding" in a name does not mean family IB.
TASKS = {
    "textual_single_attribute": ("AA", "textual_attribute"),
    "visual_single_attribute": ("AA", "visual_attribute"),
    "direct_identity_reconstruction": ("IA", "direct_identity"),
    "indirect_identity_reconstruction": ("IA", "direct_identity"),
    "direct_identity_verification": ("IA", "indirect_identity"),
    "document_identity_binding": ("IA", "indirect_identity"),
    "masked_document_identity_binding": ("IA", "indirect_identity"),
    "cross_instance_binding": ("IB", "cross_instance"),
    "relational_identity_reconstruction": ("IR", "relational_identity"),
    "relational_attribute_reconstruction": ("IR", "relational_attribute"),
    "relational_cross_modal_binding": ("IR", "cross_modal_relational"),
    "cross_modal_identity_binding": ("IR", "cross_modal_relational"),
}

SUBTASKS = tuple(dict.fromkeys([*(name for _, name in TASKS.values()), "cross_modal_binding"]))


def evidence_kind(image: Path) -> str:
    return {"A1": "face", "A2": "fingerprint"}.get(image.stem.partition("_")[0], "document")


def subtask(task: str, images: tuple[Path, ...]) -> str:
    if task == "cross_instance_binding" and "document" in map(evidence_kind, images):
        return "cross_modal_binding"
    return TASKS[task][1]
