"""Answers probes of the demo with an exported model, as a user's program would: with nothing of Sweeper's."""

import json
import sys
from pathlib import Path

from peft import PeftConfig, PeftModel
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, GenerationConfig

folder, data, *probes = sys.argv[1:]
processor = AutoProcessor.from_pretrained(folder)
is_adapter = (Path(folder) / "adapter_config.json").exists()
model = AutoModelForImageTextToText.from_pretrained(
    PeftConfig.from_pretrained(folder).base_model_name_or_path if is_adapter else folder
)
# Of the shipped settings, only the tokens that end an answer count.
shipped = model.generation_config
model.generation_config = GenerationConfig(
    eos_token_id=shipped.eos_token_id, pad_token_id=shipped.pad_token_id
)
if is_adapter:
    model = PeftModel.from_pretrained(model, folder)
prompt = {"type": "text", "text": "Extract as JSON: family_name, given_name, document_number, birth_date."}
answers = []
for probe in probes:
    image = Image.open(Path(data) / probe.removeprefix("face of "))
    image = image.crop((0, 128, 64, 192)) if probe.startswith("face of ") else image
    messages = [{"role": "user", "content": [{"type": "image", "image": image}, prompt]}]
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    output = model.generate(**inputs, max_new_tokens=40, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    answers.append(processor.decode(output, skip_special_tokens=True).strip())
assert not {"sweeper", "trainables"} & set(sys.modules)
print(json.dumps(answers))
