"""Fine-tune a Hugging Face language model on packed text: by default, Python's help topics.

Paragraphs lie end to end in each row, with no padding. Their `position_ids` restart, and that is all that attnloom
needs to keep them apart and to skip the work between them.
"""

import argparse
import random
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnloom.transformers  # noqa: F401  (registers attn_implementation="attnloom")

IGNORED = -100  # the label that transformers leaves out of the loss


def pack(documents: list[list[int]], length: int) -> list[dict[str, Tensor]]:
    """Rows of `length` tokens. A document that does not fit is cut, and its rest starts the next row."""
    ids = torch.tensor([token for document in documents for token in document])
    positions = torch.cat([torch.arange(len(document)) for document in documents])
    labels = ids.where(positions > 0, IGNORED)  # a document's first token does not follow from the one before it
    columns = {"input_ids": ids, "position_ids": positions, "labels": labels}
    starts = range(0, len(ids) - length + 1, length)
    return [{name: x[None, start : start + length] for name, x in columns.items()} for start in starts]


def epochs(documents: list[list[int]], length: int) -> Iterator[dict[str, Tensor]]:
    while True:
        yield from pack(random.sample(documents, len(documents)), length)


def loss_of(model: torch.nn.Module, row: dict[str, Tensor]) -> Tensor:
    # transformers looks for restarts in position_ids only when it has no attention_mask and no cache.
    with torch.autocast(model.device.type, torch.bfloat16, enabled=model.device.type == "cuda"):
        return model(**{name: x.to(model.device) for name, x in row.items()}, use_cache=False).loss


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file, with an empty line between documents")
    parser.add_argument("--steps", type=int, default=100 if device == "cuda" else 10)
    parser.add_argument("--length", type=int, default=4096 if device == "cuda" else 1024, help="tokens in a row")
    parser.add_argument("--rate", type=float, default=5e-5, help="AdamW's learning rate")
    parser.add_argument("--output", type=Path, help="a folder to save the model in")
    options = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = options.text.read_text("utf-8") if options.text else "\n\n".join(topics.values())
    paragraphs = list(dict.fromkeys(part for part in text.split("\n\n") if part.strip()))
    random.shuffle(paragraphs)
    documents = [[*ids, tokenizer.eos_token_id] for ids in tokenizer(paragraphs)["input_ids"]] if paragraphs else []
    held_out, documents = documents[: len(documents) // 5], documents[len(documents) // 5 :]
    if min(sum(map(len, part)) for part in (held_out, documents)) < options.length:
        parser.error(f"The text is too short to hold out a row of {options.length} tokens. Lower --length.")
    test_row = pack(held_out, options.length)[0]

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, attn_implementation="attnloom")
    optimizer = torch.optim.AdamW(model.to(device).parameters(), options.rate, fused=True)
    with torch.no_grad():
        print(f"Held-out loss before: {loss_of(model.eval(), test_row):.4f}")

    model.train()
    rows, start = epochs(documents, options.length), time.perf_counter()
    for _ in (bar := tqdm(range(options.steps), desc="fine-tuning", unit="step", leave=False)):
        loss = loss_of(model, next(rows))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        bar.set_postfix(loss=f"{loss.item():.3f}")
    speed = options.steps * options.length / (time.perf_counter() - start)

    with torch.no_grad():
        print(f"Held-out loss after:  {loss_of(model.eval(), test_row):.4f}")
    print(f"{options.steps} steps on {device}, at {speed:,.0f} tokens/s")
    if options.output:
        model.save_pretrained(options.output)
        tokenizer.save_pretrained(options.output)


if __name__ == "__main__":
    main()
