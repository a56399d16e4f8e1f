"""A small continuous-batching engine with speculation, on a subclass of the cache manager.

Steps with a prompt run eagerly. Other steps go through one frame, which on a GPU is a CUDA graph
that holds the model, the acceptance and `promote`. The output must equal plain decoding's.
"""

from collections import deque
from dataclasses import dataclass, field

import torch

from hybridstate import CacheConfig, Extend, GatedDelta, RecurrentCacheManager, Verify
from hybridstate.testing import random_tokens, random_weights

MIXER = GatedDelta(key_heads=1, value_heads=2, key_dim=128, value_dim=128)
CONFIG = CacheConfig(MIXER, [0, 1], max_requests=4, dtype=torch.float32, max_step_tokens=512)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY = 32


class Model:
    """Random tables in the place of embeddings and projections, around two recurrent layers."""

    def __init__(self):
        generator = torch.Generator().manual_seed(0)
        drawn = {"dtype": CONFIG.dtype, "device": DEVICE, "generator": generator}
        self.weights = [random_weights(MIXER, **drawn) for _ in CONFIG.layers]
        self.tables = [random_tokens(MIXER, VOCABULARY, **drawn) for _ in CONFIG.layers]
        self.habits = torch.randn(VOCABULARY, VOCABULARY, generator=generator).to(DEVICE)
        self.head = torch.randn(2 * 128, VOCABULARY, generator=generator).to(DEVICE)
        self.likeliest = self.habits.argmax(1).tolist()

    def __call__(self, cache, step, tokens):
        logits = self.habits[tokens]
        for layer, (x, a, b) in enumerate(self.tables):
            out = cache.forward(step, layer, self.weights[layer], x[tokens], a[tokens], b[tokens])
            logits = logits + out.flatten(1) @ self.head
        return logits.argmax(1)

    def draft(self, token, width):
        """A guess that ignores the state, and so is often wrong."""
        return [token, *self.draft(self.likeliest[token], width - 1)] if width else []


@dataclass(eq=False)
class Request:
    prompt: list[int]
    limit: int
    output: list[int] = field(default_factory=list)


class Engine(RecurrentCacheManager):
    def __init__(self, model, width):
        super().__init__(CONFIG, DEVICE)
        self.model, self.width, self.steps, self.finished = model, width, 0, []
        rows = CONFIG.max_requests
        self.decoding = self.frame(rows, width)
        self.tokens = torch.zeros(rows * width, dtype=torch.int64, device=DEVICE)
        self.replay = self.decode
        if DEVICE == "cuda":
            self.warmup()
            self.begin_step([], frame=self.decoding)
            self.decode()  # torch's own kernels need a first run too.
            self.begin_step([], frame=self.decoding)  # With no rows, no request is touched.
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self.decode()
            self.replay = graph.replay

    def on_free(self, request, slot):
        self.finished.append(request)

    def decode(self):
        self.predicted = self.model(self, self.decoding.step, self.tokens)
        self.counts = self.accept(self.tokens, self.predicted)
        self.promote(self.decoding.step, self.counts)

    def accept(self, tokens, predicted):
        """Per row: its first token, and every draft up to the first that the model disputes."""
        drafts, due = tokens.view(-1, self.width)[:, 1:], predicted.view(-1, self.width)[:, :-1]
        return 1 + (drafts == due).cumprod(1).sum(1)

    def serve(self, requests):
        waiting = deque(requests)
        while waiting or self.requests:
            running = self.requests
            has_room = waiting and len(running) < CONFIG.max_requests
            self.step(running, waiting.popleft() if has_room else None)
            for request in self.requests:
                if len(request.output) >= request.limit:
                    del request.output[request.limit :]
                    self.free(request)
        self.check()

    def step(self, running, new):
        rows = [Verify(request, self.width) for request in running]
        drafts = [
            t for request in running for t in self.model.draft(request.output[-1], self.width)
        ]
        if new is None:
            self.begin_step(rows, frame=self.decoding)
            self.tokens[: len(drafts)] = torch.tensor(drafts)
            self.replay()
            predicted, counts = self.predicted, self.counts
        else:
            self.allocate(new)
            step = self.begin_step([*rows, Extend(new, len(new.prompt))])
            tokens = torch.tensor(drafts + new.prompt, device=DEVICE)
            predicted = self.model(self, step, tokens)
            counts = self.accept(tokens[: len(drafts)], predicted[: len(drafts)])
            self.promote(step, counts)
            new.output.append(int(predicted[-1]))
        predicted = predicted.tolist()
        for number, (request, count) in enumerate(zip(running, counts.tolist(), strict=False)):
            request.output += predicted[number * self.width :][:count]
        self.steps += 1


def main():
    model, outputs = Model(), []
    for name, width in (("Plain decoding", 1), ("Speculation", 4)):
        requests = [Request(list(range(1 + 3 * n)), limit=40 - 3 * n) for n in range(10)]
        engine = Engine(model, width)
        engine.serve(requests)
        outputs.append([request.output for request in requests])
        tokens = sum(len(request.output) for request in engine.finished)
        print(f"{name}: {tokens} tokens in {engine.steps} steps on {engine.device}")
    if outputs[0] != outputs[1]:
        raise SystemExit("Speculation changed the output.")
    print("Both gave the same tokens.")


if __name__ == "__main__":
    main()
