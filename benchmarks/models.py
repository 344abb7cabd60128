"""Whole Hugging Face models with attn_implementation="attnloom" and "sdpa": prefill, training and generation.

The models have the shapes of published ones and random weights, so nothing is downloaded.
"""

import argparse
import copy
import functools
import os

import torch
import transformers
from saving import Row, save
from timing import compile_ahead, print_head, print_row, race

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
KINDS = ("generate", "generate_batch", "prefill", "training")
NEW_TOKENS = 16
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


def twin(model, implementation):
    """The same weights in another model, so that each implementation keeps its own batching manager."""
    other = copy.deepcopy(model, {id(x): x for x in model.parameters()})
    other.set_attn_implementation(implementation)
    other._supports_flash_attn = False  # or generate_batch would leave "sdpa" for an installed FlashAttention
    return other


def prompts(vocabulary, count, length):
    """Their lengths fall evenly from `length` to half of it."""
    generator = torch.Generator().manual_seed(length)
    lengths = [length - length * place // (2 * count) for place in range(count)]
    return [torch.randint(vocabulary, (n,), generator=generator).tolist() for n in lengths]


def left_padded(rows, device):
    ids = torch.tensor([[-1] * (len(rows[0]) - len(row)) + row for row in rows], device=device)
    return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}


@torch.inference_mode()
def prefill(model, inputs):
    return model(**inputs, logits_to_keep=1).logits


def training_step(model, length):
    ids = torch.tensor(prompts(model.config.vocab_size, 1, length), device=model.device)
    tokens = torch.arange(length, device=model.device)
    starts = torch.tensor((0, *DOCUMENTS[:-1]), device=model.device).cumsum(0) * (length - 97) // sum(DOCUMENTS)
    positions = (tokens - starts[torch.searchsorted(starts, tokens, right=True) - 1])[None]
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)  # all the work, and the same weights

    def train():
        optimizer.zero_grad()
        model(ids, position_ids=positions, labels=ids.where(positions > 0, -100), use_cache=False).loss.backward()
        optimizer.step()
        return model.model.layers[0].self_attn.q_proj.weight.grad

    return train


def generate(model, inputs):
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    return model.generate(**inputs, **options)[:, -NEW_TOKENS:]


def generate_batch(model, rows, longest):
    """The manager is kept between calls, as in a server. Shared prefixes would let a repeated call skip its prompts."""
    blocks = (longest + NEW_TOKENS) // 256 + 2
    sizes = {"num_blocks": 8 * blocks + 32, "max_blocks_per_request": blocks, "max_requests_per_batch": 32}
    batching = transformers.ContinuousBatchingConfig(**sizes, max_batch_tokens=2048, allow_block_sharing=False)
    options = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    results = model.generate_batch(rows, options, batching, progress_bar=False, persistent_manager=True)
    return torch.tensor([x.generated_tokens for x in results.values()]).view(len(rows), NEW_TOKENS)


def shapes(kind, length):
    """The number of prompts, and the longest one's length."""
    return {
        "prefill": [(1, length), (2, length)],
        "training": [(1, length)],
        "generate": [(1, 128), (8, 128), (4, length), (1, 4 * length)],
        "generate_batch": [(32, 128), (8, length)],
    }[kind]


def task(model, kind, shape, length):
    """A function with a small result, by which the implementations are compared."""
    if kind == "training":
        return training_step(model, length)
    rows = prompts(model.config.vocab_size, *shape)
    if kind == "generate_batch":
        return functools.partial(generate_batch, model, rows, length)
    return functools.partial(prefill if kind == "prefill" else generate, model, left_padded(rows, model.device))


def run_once(name, dtype, kind, shape, length):
    """One layer needs the same kernels as all of them."""
    model = twin(build(name, 1, getattr(torch, dtype), "cuda"), "attnloom")
    task(model, kind, shape, length)()
    model.destroy_cached_continuous_batching_manager()


def warmed_up(name, layers, dtype, device, length, kinds):
    """Yields each row's labels and contenders, once these have run and agreed."""
    model = build(name, layers, getattr(torch, dtype), device)
    models = [twin(model, x) for x in IMPLEMENTATIONS]
    suite = f"{name}, {model.config.num_hidden_layers} layers, {dtype}"
    for kind, shape in [(x, shape) for x in kinds for shape in shapes(x, length)]:
        title = f"{length} tokens in {len(DOCUMENTS)} documents" if kind == "training" else "{} x {}".format(*shape)
        theirs, ours = (lambda run=task(x, kind, shape, length): run().cpu() for x in models)  # noqa: B008
        expected, got = theirs(), ours()
        if got.is_floating_point():
            error = float((got - expected).float().norm() / expected.float().norm())
        else:  # rounding parts two runs sooner or later, so only the first tokens can be compared
            error = float((got[:, 0] != expected[:, 0]).sum() - 1) / len(got)
        if not error < (1e-3 if dtype == "float32" else 0.3):
            raise AssertionError(f"{suite}, {kind}, {title}: the results differ by {error:.2g}")
        yield (suite, title, kind), dict(zip(IMPLEMENTATIONS, (theirs, ours), strict=True))


def report(rows, device, seconds, path=None):
    where = torch.cuda.get_device_name() if device == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    machine, saved = f"{where}, torch {torch.__version__}, transformers {transformers.__version__}", []
    columns, figures = ["Model", "Prompts x the longest", "Task"], ['"sdpa" ms', '"attnloom" ms', "Speed-up"]
    print_head(f"{NEW_TOKENS} new tokens; {machine}", columns, figures)
    for labels, contenders in rows:
        theirs, ours = (x * 1e3 for x in race(contenders, seconds).values())
        print_row(*labels, f"{theirs:.1f}", f"{ours:.1f}", f"{theirs / ours:.2f}x")
        saved.append(Row(*labels, ours, '"sdpa"', theirs))
        if path:
            save(path, machine, saved)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.device_count() else "cpu")
    parser.add_argument("--models", nargs="+", choices=MODELS, help="default: the last on a GPU, the first on a CPU")
    parser.add_argument("--tasks", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--layers", type=int, help="default: all on a GPU, 2 on a CPU")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="default: bfloat16 on a GPU, else float32")
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--seconds", type=float, default=2.0, help="for each figure")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes that compile for a GPU")
    parser.add_argument("--save", metavar="FILE")
    options = parser.parse_args()
    is_gpu, length = options.device == "cuda", options.length
    names = options.models or [list(MODELS)[-1 if is_gpu else 0]]
    layers, dtype = options.layers or (None if is_gpu else 2), options.dtype or ("bfloat16" if is_gpu else "float32")
    if is_gpu:
        tasks = [(kind, shape, length) for kind in options.tasks for shape in shapes(kind, length)]
        jobs = [functools.partial(run_once, name, dtype, *x) for name in names for x in tasks]
        compile_ahead(jobs, options.jobs, "spawn")  # the imports have started CUDA, which a fork could not use
    rows = (x for name in names for x in warmed_up(name, layers, dtype, options.device, length, options.tasks))
    report(rows, options.device, options.seconds, options.save)


if __name__ == "__main__":
    main()
