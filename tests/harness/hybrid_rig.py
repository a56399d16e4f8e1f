"""A one-token-table "model" on a cache, every output of which is checked against float64."""

from dataclasses import replace

import torch

from hybridstate import (
    Attention,
    CacheConfig,
    Extend,
    GatedDelta,
    HybridCacheManager,
    RecurrentCacheManager,
    Verify,
)
from hybridstate.testing import Oracle, random_tokens, random_weights, relative_error

MIXER = GatedDelta(1, 2, 16, 16)
VOCABULARY = 256
#: A token whose every input is NaN.
POISON = VOCABULARY - 1


def config(**options):
    """Layer 1 is of both kinds."""
    mixer = options.pop("mixer", MIXER)
    defaults = {
        "max_requests": 4,
        "max_width": 8,
        "dtype": torch.float32,
        "max_step_tokens": 1024,
        "attention": Attention([1, 2], 2, 16),
        "page_size": 4,
        "num_pages": 64,
    }
    layers = options.pop("layers", [0, 1] if mixer else [])
    return CacheConfig(mixer, layers, **{**defaults, **options})


def text(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(POISON, (count,), generator=generator).tolist()


def path_to(parents, leaf):
    return [] if leaf < 0 else [*path_to(parents, parents[leaf]), leaf]


class Rig:
    """`history[request]` lists the tokens that the cache should hold."""

    def __init__(self, config, device="cpu", backend=None, *, group=2, tolerance=3e-6):
        kind = HybridCacheManager if config.attention else RecurrentCacheManager
        self.cache, self.config, self.tolerance = (
            kind(config, device, backend=backend),
            config,
            tolerance,
        )
        self.history, self._oracles = {}, {}
        generator, dtype = torch.Generator().manual_seed(0), config.dtype
        drawn = {"dtype": dtype, "device": device, "generator": generator}
        mixer, attention = config.mixer, config.attention
        self.weights = {layer: random_weights(mixer, **drawn) for layer in config.layers}
        self.mixer_inputs = random_tokens(mixer, VOCABULARY, **drawn) if mixer else ()
        self.attention_inputs = {}
        for layer in attention.layers if attention else ():
            shape = (VOCABULARY, (group + 2) * attention.kv_heads, attention.head_dim)
            self.attention_inputs[layer] = torch.randn(shape, generator=generator).to(device, dtype)
        for inputs in (*self.mixer_inputs, *self.attention_inputs.values()):
            inputs[POISON] = torch.nan
        for name in ("keys", "values", "ssm", "conv"):
            if name in self.cache.buffers:
                self.cache.buffers[name].fill_(torch.nan)

    def allocate(self, *requests):
        for request in requests:
            self.cache.allocate(request)
            self.history[request] = []

    def plant(self, request, tokens):
        """Add a request that holds these tokens, without running them."""
        self.allocate(request)
        state = replace(self.cache.read(request), num_tokens=len(tokens))
        for index, layer in enumerate(self.weights):
            oracle = self.oracle(layer, tokens)
            state.conv[index], state.ssm[index] = oracle.conv, oracle.ssm
        if self.attention_inputs:
            _, keys, values = zip(
                *(self.qkv(n, tokens) for n in self.attention_inputs), strict=True
            )
            state = replace(state, keys=torch.stack(keys), values=torch.stack(values))
        self.cache.write(request, state)
        self.history[request] = list(tokens)

    def fork(self, source, request):
        self.cache.fork(source, request)
        self.history[request] = list(self.history[source])

    def reuse(self, request, tokens, **options):
        found = self.cache.allocate_from_prefix(request, tokens, **options)
        self.history[request] = tokens[:found]
        return found

    def free(self, *requests):
        for request in requests:
            self.cache.free(request)
            del self.history[request]

    def extend(self, request, tokens, **options):
        self.step([(Extend(request, len(tokens), **options), tokens)])

    def verify(self, request, tokens, leaf, parents=None, *, on_device=False, **options):
        row = Verify(request, len(tokens), parents, **options)
        self.step([(row, tokens)], [leaf], on_device=on_device)

    def step(self, rows, leaves=(), *, frame=None, on_device=False):
        """Run `(row, tokens)` pairs through every layer, and promote."""
        step = self.cache.begin_step([row for row, _ in rows], frame=frame)
        self.compare(rows, self.layers(step, self.packed(rows, step.num_tokens)))
        if leaves:
            given = torch.tensor(leaves, device=self.cache.device) if on_device else leaves
            self.cache.promote(step, leaves=given)
        self.record(rows, leaves)

    def packed(self, rows, size):
        tokens = [token for _, own in rows for token in own]
        return torch.tensor(tokens + [POISON] * (size - len(tokens)), device=self.cache.device)

    def layers(self, step, tokens):
        outputs = {"positions": self.cache.positions(step)}
        for layer, weights in self.weights.items():
            inputs = (values[tokens] for values in self.mixer_inputs)
            outputs["mixer", layer] = self.cache.forward(step, layer, weights, *inputs)
        for layer in self.attention_inputs:
            outputs["attention", layer] = self.cache.attend(step, layer, *self.qkv(layer, tokens))
        return outputs

    def qkv(self, layer, tokens):
        inputs, heads = self.attention_inputs[layer][tokens], self.config.attention.kv_heads
        return inputs.split([inputs.shape[1] - 2 * heads, heads, heads], 1)

    def record(self, rows, leaves):
        leaves = iter(leaves)
        for row, tokens in rows:
            leaf = next(leaves) if isinstance(row, Verify) else len(tokens) - 1
            nodes = path_to(row.parents, leaf) if row.parents else range(leaf + 1)
            self.history[row.request] += [tokens[node] for node in nodes]

    def compare(self, rows, outputs):
        first = 0
        for row, tokens in rows:
            past, width = self.history[row.request], len(tokens)
            paths = [range(width)]
            if row.parents:
                paths = [path_to(row.parents, n) for n in range(width) if n not in row.parents]
            for path in paths:
                own = [tokens[node] for node in path]
                places = [first + node for node in path]
                wanted = list(range(len(past), len(past) + len(own)))
                assert outputs["positions"][places].tolist() == wanted
                sound = own.index(POISON) if POISON in own else len(own)
                for key, expected in self.expected(past, own[:sound]).items():
                    assert relative_error(outputs[key][places[:sound]], expected) < self.tolerance
                    assert outputs[key][places[sound:]].isnan().all()
            first += width
        assert not any(output[first:].any() for output in outputs.values())

    def expected(self, past, own):
        found = {}
        for layer in self.weights:
            oracle = self.oracle(layer, past).copy()
            found["mixer", layer] = oracle.extend(*(values[own] for values in self.mixer_inputs))
            self._oracles[layer, (*past, *own)] = oracle
        for layer in self.attention_inputs:
            attention = self.config.attention
            q, k, v = (values.double().transpose(0, 1) for values in self.qkv(layer, past + own))
            k, v = (values.repeat_interleave(len(q) // len(k), 0) for values in (k, v))
            scores = q[:, len(past) :] @ k.mT * (attention.scale or attention.head_dim**-0.5)
            at = torch.arange(k.shape[1], device=k.device)
            distance = at[len(past) :, None] - at
            hidden = (distance < 0) | (distance >= (attention.sliding_window or len(at)))
            weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
            found["attention", layer] = (weights @ v).transpose(0, 1)
        return found

    def oracle(self, layer, tokens):
        """The state after these tokens, from the longest run of them worked out before."""
        tokens = tuple(tokens)
        known = next(
            (n for n in range(len(tokens), 0, -1) if (layer, tokens[:n]) in self._oracles), 0
        )
        oracle = Oracle(self.config.mixer, self.weights[layer])
        if known:
            oracle = self._oracles[layer, tokens[:known]].copy()
        if rest := list(tokens[known:]):
            oracle.extend(*(values[rest] for values in self.mixer_inputs))
        self._oracles[layer, tokens] = oracle
        return oracle

    def assert_state(self, conv, ssm, tokens):
        for index, layer in enumerate(self.weights):
            oracle = self.oracle(layer, tokens)
            assert relative_error(conv[index], oracle.conv) == 0
            assert relative_error(ssm[index], oracle.ssm) < self.tolerance

    def assert_holds(self, state, tokens):
        assert state.num_tokens == len(tokens)
        self.assert_state(state.conv, state.ssm, tokens)
        for index, layer in enumerate(self.attention_inputs):
            _, keys, values = self.qkv(layer, tokens)
            assert torch.equal(state.keys[index].cpu(), keys.cpu())
            assert torch.equal(state.values[index].cpu(), values.cpu())

    def assert_all_right(self):
        self.cache.check()
        for request, tokens in self.history.items():
            self.assert_holds(self.cache.read(request), tokens)

    def assert_idle(self):
        assert not self.cache.requests
        assert self.cache.free_slots == self.config.num_slots
        if self.attention_inputs:
            assert self.cache.free_pages == self.config.num_pages
