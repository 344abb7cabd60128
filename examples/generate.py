"""Greedy text generation for several prompts at once, with continuous batching over a paged cache.

    python examples/generate.py "What is the capital of France?" "Write a haiku about looms."

Each step is one ragged batch: a token for every request that is decoding, and chunks of the prompts that are still
being read. A request that ends gives its pages to one that waits. transformers supplies the weights and the layers
around attention.
"""

import argparse
from collections import deque

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import attnloom
from attnloom import masks

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "What is the capital of France?",
    "Write a haiku about looms.",
    "Explain in one sentence why the sky is blue.",
    "Name three prime numbers.",
    "What does a compiler do?",
]
PAGE_SIZE = 16


def forward(model, pools, tokens, step):
    """The logits after each request's last token. `tokens` holds the new tokens of all requests, end to end."""
    x = model.model.embed_tokens(tokens)
    cos, sin = (table[0] for table in model.model.rotary_emb(x, step.positions[None]))
    for layer, (k_pages, v_pages) in zip(model.model.layers, pools, strict=True):
        attention, normed = layer.self_attn, layer.input_layernorm(x)
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        q, k, v = (project(normed).unflatten(1, (-1, attention.head_dim)) for project in projections)
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        k_pages[step.slots], v_pages[step.slots] = k, v
        out = attnloom.paged_attention(
            q, k_pages, v_pages, step.page_table, step.kv_lengths, q_lengths=step.q_lengths, mask=masks.causal()
        )
        x = x + attention.o_proj(out.flatten(1))
        x = x + layer.mlp(layer.post_attention_layernorm(x))
    return model.lm_head(model.model.norm(x[step.q_lengths.cumsum(0) - 1]))


@torch.inference_mode()
def generate(model, prompts, max_new_tokens, max_requests=3, chunk=32):
    """Yields `(the prompt's number, its new tokens)` as each request ends. Prompts are lists of token ids."""
    config = model.config
    pages = max_requests * -(-(max(map(len, prompts)) + max_new_tokens) // PAGE_SIZE)
    shape = (config.num_hidden_layers, 2, pages, PAGE_SIZE, config.num_key_value_heads, config.head_dim)
    pools = torch.empty(shape, dtype=model.dtype, device=model.device)
    cache = attnloom.PagedCache(*pools.flatten(0, 1))
    waiting, unread, answers = deque(enumerate(prompts)), {}, {}
    while waiting or unread:
        while waiting and len(unread) < max_requests:
            number, prompt = waiting.popleft()
            unread[number], answers[number] = prompt, []
        batch = {number: tokens[:chunk] for number, tokens in unread.items()}
        step = cache.append({number: len(tokens) for number, tokens in batch.items()})
        tokens = torch.tensor([token for tokens in batch.values() for token in tokens], device=model.device)
        for number, token in zip(batch, forward(model, pools, tokens, step).argmax(-1).tolist(), strict=True):
            unread[number] = unread[number][chunk:]
            if unread[number]:
                continue
            answers[number].append(token)
            unread[number] = [token]
            if token == config.eos_token_id or len(answers[number]) == max_new_tokens:
                del unread[number]
                cache.free(number)
                yield number, answers.pop(number)


def as_chat(tokenizer, prompt):
    messages = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--max-new-tokens", type=int, default=48)
    arguments = parser.parse_args()
    if arguments.max_new_tokens < 1:
        parser.error("--max-new-tokens must be at least 1")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    prompts = [as_chat(tokenizer, prompt) for prompt in arguments.prompts]
    for number, tokens in generate(model, prompts, arguments.max_new_tokens):
        print(f"> {arguments.prompts[number]}\n{tokenizer.decode(tokens, skip_special_tokens=True)}\n", flush=True)


if __name__ == "__main__":
    main()
