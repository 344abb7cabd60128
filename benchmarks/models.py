"""Whole Hugging Face models with attn_implementation="attnloom" and "sdpa": prefill, and a packed training step.

The models have the shapes of published ones and random weights, so nothing is downloaded.
"""

import argparse
import functools

import torch
import transformers
from timing import print_head, print_row, race

import attnloom.transformers  # noqa: F401

MODELS = {
    "SmolLM2-135M": {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "vocab_size": 49152,
    },
    "Llama-3.2-1B": {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    },
}
IMPLEMENTATIONS = ("sdpa", "attnloom")
DOCUMENTS = (3, 1, 7, 2, 4, 1, 9, 5)  # their shares of a packed row


def build(name, layers, dtype, device):
    """With fewer layers the vocabulary shrinks alike, so that attention keeps its share of the work."""
    sizes = MODELS[name]
    if layers is not None:
        vocabulary = sizes["vocab_size"] * layers // sizes["num_hidden_layers"] // 64 * 64
        sizes = sizes | {"num_hidden_layers": layers, "vocab_size": vocabulary}
    config = transformers.LlamaConfig(**sizes, max_position_embeddings=2**17, tie_word_embeddings=True)
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def tasks(model, length):
    """{name: function}. Each returns a small result, by which the implementations are compared."""
    ids = torch.randint(model.config.vocab_size, (2, length), device=model.device)
    tokens = torch.arange(length, device=model.device)
    padding = torch.stack([tokens >= 0, tokens >= length // 4]).long()
    starts = torch.tensor((0, *DOCUMENTS[:-1]), device=model.device).cumsum(0) * (length - 97) // sum(DOCUMENTS)
    positions = (tokens - starts[torch.searchsorted(starts, tokens, right=True) - 1])[None]
    labels = ids[:1].where(positions > 0, -100)
    optimizer = torch.optim.AdamW(
        model.parameters(), lr=0.0, fused=True
    )  # all the work, and the same weights each time

    @torch.inference_mode()
    def prefill(*inputs):
        return model(*inputs, logits_to_keep=1).logits

    def train():
        optimizer.zero_grad()
        model(ids[:1], position_ids=positions, labels=labels, use_cache=False).loss.backward()
        optimizer.step()
        return model.model.layers[0].self_attn.q_proj.weight.grad

    return {
        "prefill, 1 prompt": functools.partial(prefill, ids[:1]),
        "prefill, 2 prompts, one left-padded": functools.partial(prefill, ids, padding),
        f"training step, {len(DOCUMENTS)} packed documents": train,
    }


def using(implementation, model, task):
    model.config._attn_implementation = implementation  # `set_attn_implementation` takes milliseconds
    result = task()
    if result.is_cuda:
        torch.cuda.synchronize()
    return result


def warmed_up(name, layers, dtype, device, length):
    """Yields each row's labels and contenders, once these have run and agreed."""
    model = build(name, layers, getattr(torch, dtype), device)
    for label, task in tasks(model, length).items():
        contenders = {x: functools.partial(using, x, model, task) for x in IMPLEMENTATIONS}
        expected, got = (run().float() for run in contenders.values())
        error = float((got - expected).norm() / expected.norm())
        if not error < (1e-3 if dtype == "float32" else 0.2):
            raise AssertionError(f"{name}, {label}: the results differ by {error:.2g} of their norm")
        yield (name, model.config.num_hidden_layers, dtype, label), contenders


def report(rows, device, length, seconds):
    where = torch.cuda.get_device_name() if device == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    figures = ['"sdpa" ms', '"attnloom" ms', "Speed-up"]
    print_head(f"{length} tokens a row; {where}; {versions}", ["Model", "Layers", "dtype", "Task"], figures)
    for labels, contenders in rows:
        theirs, ours = race(contenders, seconds).values()
        print_row(*labels, f"{theirs * 1e3:.1f}", f"{ours * 1e3:.1f}", f"{theirs / ours:.2f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--models", nargs="+", choices=MODELS, help="default: all on a GPU, the first on a CPU")
    parser.add_argument("--layers", type=int, help="default: all on a GPU, 2 on a CPU")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="default: bfloat16 on a GPU, else float32")
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--seconds", type=float, default=4.0, help="for each figure")
    options = parser.parse_args()
    is_gpu = options.device == "cuda"
    names = options.models or list(MODELS)[: None if is_gpu else 1]
    layers, dtype = options.layers or (None if is_gpu else 2), options.dtype or ("bfloat16" if is_gpu else "float32")
    rows = (row for name in names for row in warmed_up(name, layers, dtype, options.device, options.length))
    report(rows, options.device, options.length, options.seconds)


if __name__ == "__main__":
    main()
