"""Fine-tune a tiny model on six fictitious customers, erase one with the installed Sweeper, and pack it all.

Usage: python write_erasure.py ARCHIVE
"""

import json
import shutil
import sys

from write_runs import HOME, pack, sweeper, write_model

PEOPLE = [
    ("c1", "Ilka Brandl", "K-7305-2291", "Graz"),
    ("c2", "Omar Haddad", "M-1846-9073", "Linz"),
    ("c3", "Mei Tanaka", "R-5512-6408", "Graz"),
    ("c4", "Joao Pires", "T-9927-3154", "Wels"),
    ("c5", "Sara Lind", "B-4068-7719", "Linz"),
    ("c6", "Emil Novak", "W-2673-8045", "Wels"),
]


def write_data():
    """Write the table and the rows, and return each row's question and answer."""
    lines = ["id,name,account,city", *map(",".join, PEOPLE)]
    (HOME / "people.csv").write_text("\n".join(lines) + "\n")
    rows = []
    for id_, name, account, city in PEOPLE:
        rows += [(id_, f"Account of {name}?", account), (id_, f"City of {name}?", city)]
    rows.append(("c1", "Is the parcel late?", "Yes"))  # only its key says whose it is
    with (HOME / "train.jsonl").open("w") as file:
        for id_, question, answer in rows:
            print(json.dumps({"person_id": id_, "messages": messages(question, answer)}), file=file)
    return [row[1:] for row in rows]


def messages(question, answer):
    turns = ("user", question), ("assistant", answer)
    return [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns]


def fine_tune(rows):
    import torch
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(HOME / "base")
    model = transformers.AutoModelForImageTextToText.from_pretrained(HOME / "base")
    texts = [processor.apply_chat_template(messages(*row)) for row in rows]
    batch = processor.tokenizer(texts, padding=True, add_special_tokens=False, return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for _ in range(300):
        model(**batch, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(HOME / "tuned")
    processor.save_pretrained(HOME / "tuned")


if __name__ == "__main__":
    HOME.mkdir()
    write_model(HOME / "base")
    fine_tune(write_data())
    options = "--model=tuned --base=base --data=train.jsonl --people=people.csv --forget=c1 --out=runs/erased"
    quick = "methods.fade.steps=60 methods.fade.push=0.2 exposure.steps=[2] benchmark.max_new_tokens=16"
    changes = [f"--set={change}" for change in (*quick.split(), "select.utility_floor=0.5")]
    assert sweeper("erase", *options.split(), *changes).wait() == 0
    pack(sys.argv[1])
    shutil.rmtree(HOME)
