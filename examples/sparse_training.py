"""Train a small model that learns which blocks of keys to attend to, and attends to those alone.

A row holds facts, a block of them for each topic, and then questions. A cheap indexer rates the blocks for each query,
and attention loads only the best few. A list has no gradient, so the ratings also join the scores: that trains them.
"""

import argparse

import torch
from torch import Tensor, nn
from torch.nn import functional

import attnloom
from attnloom import masks

TOPICS, BLOCK, CHOSEN, VALUES, QUESTIONS = 32, 16, 4, 50, 128  # a topic has a block's worth of names
WIDTH, HEADS, INDEXER_WIDTH = 64, 2, 32


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.topic, self.name, self.value = (nn.Embedding(count, WIDTH) for count in (TOPICS, BLOCK, VALUES))
        self.sharpness = nn.Parameter(torch.linspace(0.4, 0.6, HEADS)[:, None])
        self.sinks = nn.Parameter(torch.full((HEADS,), 6.0))
        self.index_q, self.index_k = nn.Linear(WIDTH, INDEXER_WIDTH), nn.Linear(WIDTH, INDEXER_WIDTH)
        self.head = nn.Linear(HEADS * WIDTH, VALUES)

    def forward(self, facts: Tensor, questions: Tensor) -> tuple[Tensor, Tensor]:
        """Logits of the answers, and the blocks that were chosen."""
        known = self.topic(facts[0]) + self.name(facts[1]) + self.value(facts[2])
        asked = self.topic(questions[0]) + self.name(questions[1])

        summaries = self.index_k(known).unflatten(1, (-1, BLOCK)).mean(2)
        ratings = self.index_q(asked) @ summaries.mT * INDEXER_WIDTH**-0.5  # [row, query, block]
        noise = -torch.empty_like(ratings).exponential_().log()  # so that a block with a poor rating is still tried
        chosen = (ratings + noise).topk(CHOSEN).indices

        # A rating counts only against the others, and a sink lets a query whose blocks are all wrong attend to none.
        ratings = ratings.log_softmax(-1)

        def rated(score, b, h, q_idx, kv_idx):
            return score + ratings[b, attnloom.index(q_idx), kv_idx // BLOCK]

        q, kv = asked[:, :, None] * self.sharpness, known[:, :, None]
        mask = masks.selected(chosen[:, None], block=BLOCK)  # one group: both heads share each list
        out = attnloom.attention(q, kv, kv, mask=mask, score=rated, sinks=self.sinks, layout="bshd")
        return self.head(out.flatten(2)), chosen


def batch(rows: int, device: str) -> tuple[Tensor, Tensor, Tensor]:
    """Facts and questions as `[topic, name or value, row, token]`, and the block that holds each answer."""
    topics = torch.rand(rows, TOPICS).argsort().repeat_interleave(BLOCK, 1)
    names = torch.rand(rows, TOPICS, BLOCK).argsort().flatten(1)
    facts = torch.stack([topics, names, torch.randint(VALUES, topics.shape)]).to(device)
    places = torch.randint(TOPICS * BLOCK, (rows, QUESTIONS), device=device)
    return facts, facts.gather(2, places.expand(3, -1, -1)), places // BLOCK


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = Model().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    print(f"Each query attends to {CHOSEN} of {TOPICS} blocks.\nstep    loss  right block  right answer")
    for step in range(1, options.steps + 1):
        facts, questions, blocks = batch(4, device)
        logits, chosen = model(facts, questions)
        loss = functional.cross_entropy(logits.flatten(0, 1), questions[2].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step == 1 or step % 20 == 0 or step == options.steps:
            found, right = (chosen == blocks[..., None]).any(-1), logits.argmax(-1) == questions[2]
            print(f"{step:4}{loss.item():8.3f}{found.float().mean():13.0%}{right.float().mean():14.0%}")


if __name__ == "__main__":
    main()
