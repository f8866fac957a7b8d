"""Language models without a vision side, such as Llama, Qwen or SmolLM2."""

from pathlib import Path
from typing import Any

from trainables.models.families.general import General
from trainables.models.turn_forms import Message, with_text


def is_text_only(model_type: str) -> bool:
    """Say whether the installed transformers has it as a language model alone. That takes seconds to import."""
    from transformers.models.auto import modeling_auto as known

    # transformers also lists encoders such as BERT, which see the answer, and BART, of which it would load half.
    others = (
        known.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        known.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        known.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    )
    is_causal = model_type in known.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return is_causal and not any(model_type in listed for listed in others)


class TextProcessor:
    """Gives a tokenizer a processor's interface, in which a turn is a list of parts."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.chat_template = tokenizer.chat_template

    def apply_chat_template(
        self, conversation: list[Any], processor_kwargs: dict[str, Any] | None = None, **options: Any
    ) -> Any:
        is_batch = isinstance(conversation[0], list)
        turns = list(map(_as_text, conversation)) if is_batch else _as_text(conversation)
        # Llama's tokenizers have none, and the mask hides whichever token pads.
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        return self.tokenizer.apply_chat_template(turns, **processor_kwargs or {}, **options)

    def to_json_string(self) -> str:
        return "{}"  # it has no settings beside the tokenizer's

    def save_pretrained(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)


def _as_text(messages: list[Message]) -> list[Message]:
    return [with_text(each) if isinstance(each.get("content"), list) else each for each in messages]


class Text(General):
    name = "text"
    packs = True
    sees_images = False
    auto_class = "AutoModelForCausalLM"

    @classmethod
    def load_processor(cls, folder: Path, trust_remote_code: bool) -> TextProcessor:
        from transformers import AutoTokenizer

        return TextProcessor(AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code))

    def rewrite(self, prompt: str) -> str:
        return prompt
