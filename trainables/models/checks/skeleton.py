"""A model without its weights, which tells before any training what can be done with it."""

from collections.abc import Iterable

from trainables.errors import InputError
from trainables.models.chat import Chat
from trainables.models.families import Tower
from trainables.models.families.general import General
from trainables.models.families.text import Text
from trainables.models.source import BUILT_IN, Source


def check_general(source: Source, needs: Iterable[tuple[str, Tower]]) -> None:
    """Refuse a model that the general family cannot run, and each method that needs MLPs which it lacks."""
    # A built-in model may have no files yet, and a checkpoint's own code runs on the workers alone.
    if source.name in BUILT_IN or source.trust_remote_code or source.family_class() not in (General, Text):
        return
    import torch
    import transformers

    family_class = source.family_class()

    try:
        with source.files() as folder:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            processor = family_class.load_processor(folder, trust_remote_code=False)
        with torch.device("meta"):
            network = getattr(transformers, family_class.auto_class).from_config(config)
        family = family_class(network, processor)
        Chat(processor, rewrite=str)
        if not family.linear["language"]:
            raise InputError(
                "Its blocks have no linear layers, which every method needs. GPT-2's are Conv1D."
            )
        for method, tower in needs:
            family.require_mlps(method, tower)
    except (InputError, ImportError, OSError) as error:  # transformers names a missing package or file
        raise InputError(f"{source.name}: {' '.join(str(error).split())}") from None
