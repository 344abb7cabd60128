"""Fine-tune a pretrained language model to live with a cheaper mask: a short window, and a document's first tokens.

The model is trained on packed text, as in finetune.py. It then generates under the same mask.
"""

import argparse
import random
from pydoc_data.topics import topics

import torch
from finetune import epochs, loss_of, pack
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

from attnloom import masks
from attnloom.transformers import customize


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
    parser.add_argument("--window", type=int, default=16, help="how many of the latest tokens a token sees")
    parser.add_argument("--first", type=int, default=2, help="how many of its document's first tokens it also sees")
    parser.add_argument("--steps", type=int, default=100 if device == "cuda" else 10)
    parser.add_argument("--length", type=int, default=4096 if device == "cuda" else 512, help="tokens in a row")
    parser.add_argument("--rate", type=float, default=5e-5, help="AdamW's learning rate")
    options = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    paragraphs = [part for part in dict.fromkeys("\n\n".join(topics.values()).split("\n\n")) if len(part) > 200]
    random.shuffle(paragraphs)
    documents = [[*ids, tokenizer.eos_token_id] for ids in tokenizer(paragraphs)["input_ids"]]
    test_row = pack(documents[: len(documents) // 5], options.length)[0]
    rows = epochs(documents[len(documents) // 5 :], options.length)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, attn_implementation="attnloom")
    optimizer = torch.optim.AdamW(model.to(device).parameters(), options.rate, fused=True)

    @torch.no_grad()
    def report(label: str) -> None:
        print(f"Held-out loss {label}: {loss_of(model.eval(), test_row):.4f}")

    report("with the model's own mask")
    # Positions count from each document's start, so every packed document has first tokens of its own.
    first_tokens = masks.causal() & (lambda b, h, q_idx, kv_idx: kv_idx < options.first)
    customize(model, mask=masks.sliding_window(options.window) | first_tokens)
    report("with the new mask")

    model.train()
    for _ in trange(options.steps, desc="fine-tuning", unit="step", leave=False):
        loss_of(model, next(rows)).backward()
        optimizer.step()
        optimizer.zero_grad()
    report("after fine-tuning")

    prompt = tokenizer("The for statement is used to", return_tensors="pt").to(device)
    print(tokenizer.decode(model.generate(**prompt, max_new_tokens=24, do_sample=False)[0]))


if __name__ == "__main__":
    main()
