"""Train a small Flax transformer on Python's help topics, packed into rows, with attnloom and with Flax's attention.

Both models start from the same weights and see the same batches, so their losses should agree.
"""

import argparse
import itertools
import statistics
import time
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from attnloom import compat, masks

WIDTH, HEADS, LAYERS, LONGEST_DOCUMENT = 128, 2, 2, 512


def sparse_mask(ids):
    """A pytree of `ids`, so a new batch compiles nothing, and yet skips its own empty tiles."""
    return masks.documents(ids) & masks.causal()


def dense_mask(ids):
    return jnp.tril(ids[:, None, :, None] == ids[:, None, None, :])


WAYS = {"attnloom": (compat.flax_attention, sparse_mask), "Flax": (nnx.dot_product_attention, dense_mask)}


class Layer(nnx.Module):
    def __init__(self, attention_fn, rngs):
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, attention_fn=attention_fn, decode=False, rngs=rngs)
        widen, narrow = nnx.Linear(WIDTH, 2 * WIDTH, rngs=rngs), nnx.Linear(2 * WIDTH, WIDTH, rngs=rngs)
        self.mlp = nnx.Sequential(nnx.LayerNorm(WIDTH, rngs=rngs), widen, nnx.gelu, narrow)

    def __call__(self, x, mask):
        x = x + self.attention(self.norm(x), mask=mask)
        return x + self.mlp(x)


class Model(nnx.Module):
    def __init__(self, attention_fn, rngs):
        self.byte, self.position = nnx.Embed(256, WIDTH, rngs=rngs), nnx.Embed(LONGEST_DOCUMENT, WIDTH, rngs=rngs)
        self.layers = nnx.List([Layer(attention_fn, rngs) for _ in range(LAYERS)])
        self.head = nnx.Sequential(nnx.LayerNorm(WIDTH, rngs=rngs), nnx.Linear(WIDTH, 256, rngs=rngs))

    def __call__(self, text, positions, mask):
        x = self.byte(text) + self.position(positions)
        for layer in self.layers:
            x = layer(x, mask)
        return self.head(x)


def packed_batches(rows, length):
    """Bytes, next bytes, positions and document ids, each [row, token]. A document is one paragraph."""
    parts = (part.encode()[: LONGEST_DOCUMENT + 1] for text in topics.values() for part in text.split("\n\n"))
    texts = [np.frombuffer(part, np.uint8) for part in parts if len(part) > 100]
    random = np.random.default_rng(0)
    while True:
        shuffled = [texts[i] for i in random.permutation(len(texts))]
        columns = [np.broadcast_arrays(x[:-1], x[1:], np.arange(len(x) - 1), i) for i, x in enumerate(shuffled)]
        stream = np.concatenate(columns, axis=1, dtype=np.int32)
        count = stream.shape[1] // (rows * length)
        yield from stream[:, : count * rows * length].reshape(4, count, rows, length).swapaxes(0, 1)


@nnx.jit
def step(model, optimizer, text, following, positions, mask):
    def loss_of(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(text, positions, mask), following).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--length", type=int, default=2048, help="tokens in a row, at most 65536")
    options = parser.parse_args()
    if options.steps < 1 or not 1 <= options.length <= 2**16:
        parser.error("--steps must be at least 1, and --length from 1 to 65536")
    models = {name: Model(attention_fn, nnx.Rngs(0)) for name, (attention_fn, _) in WAYS.items()}
    optimizers = {name: nnx.Optimizer(model, optax.adamw(3e-3), wrt=nnx.Param) for name, model in models.items()}
    seconds = {name: [] for name in WAYS}
    print("step" + "".join(f"{name + ' loss':>15}" for name in WAYS))
    for number, (*tokens, ids) in enumerate(itertools.islice(packed_batches(2, options.length), options.steps), 1):
        losses = []
        for name, (_, mask_of) in WAYS.items():
            start = time.perf_counter()
            losses.append(float(step(models[name], optimizers[name], *tokens, mask_of(jnp.asarray(ids)))))
            seconds[name].append(time.perf_counter() - start)
        if number == 1 or number % 5 == 0 or number == options.steps:
            print(f"{number:4}" + "".join(f"{loss:15.4f}" for loss in losses), flush=True)
    print(f"\nWhole training steps on {jax.default_backend()}, masks included (median):")
    for name, times in seconds.items():
        print(f"  {name:9}{statistics.median_low(times) * 1e3:8.1f} ms")


if __name__ == "__main__":
    main()
