"""The conformance kit's driver, with token ids, attention outputs and tensor-parallel shards."""

import random
from dataclasses import replace
from typing import NamedTuple

import torch

from hybridstate import Extend, HybridCacheManager, MixerWeights, RequestState, Verify
from hybridstate.parallel import head_range, slice_inputs, slice_weights
from hybridstate.testing import random_tokens, random_weights, relative_error
from hybridstate.testing.driver import Driver, Expected, cut, parents_of
from hybridstate.testing.reference import Reference

#: The token whose every input is NaN. Ordinary tokens are the ids below it.
POISON = 255


def text(count, seed=0):
    """`count` ordinary token ids."""
    return random.Random(seed).choices(range(POISON), k=count)


class StepResults(NamedTuple):
    #: For each recurrent layer, the convolution's result and the output.
    mixers: list
    #: For each attention layer, the output.
    attention: list
    positions: torch.Tensor


class TokenDriver(Driver):
    """A `Driver` whose inputs are looked up by token id, so equal tokens give equal states.

    Rows get random ids unless the test gives its own. Beyond what `Driver` checks, positions must
    be exact, and each output and float32 state must be within `tolerance` as soon as it is seen.

    Attention has `group` query heads for each key head. With `shard=(config, rank, ranks)`, the
    cache holds one rank's recurrent heads, and gets that rank's part of the whole model's inputs.
    """

    def __init__(self, cache, *, group=2, tolerance=3e-6, shard=None):
        config, generator = cache.config, torch.Generator().manual_seed(0)
        whole, rank, ranks = shard or (config, 0, 1)
        drawn = {"dtype": config.dtype, "generator": generator}
        #: The inputs of every token id: `x, a, b` for each recurrent layer, then `q, k, v` for
        #: each attention layer.
        self._tables, weights = [], []
        for _ in config.layers:
            mixer, heads = whole.mixer, head_range(whole.mixer, rank, ranks)
            weights.append(slice_weights(mixer, random_weights(mixer, **drawn), heads))
            table = random_tokens(mixer, POISON + 1, **drawn)
            self._tables.append(slice_inputs(mixer, *table, heads))
        paged = isinstance(cache, HybridCacheManager)
        self.attention_layers = config.attention.layers if paged else ()
        for _ in self.attention_layers:
            heads, dim = config.attention.kv_heads, config.attention.head_dim
            table = torch.randn(POISON + 1, (group + 2) * heads, dim, generator=generator)
            self._tables.append(table.to(config.dtype).split([group * heads, heads, heads], 1))
        for values in (values for table in self._tables for values in table if values is not None):
            values[POISON] = torch.nan

        super().__init__(cache)
        self.weights = {
            layer: MixerWeights(*self.upload(list(vars(own).values())))
            for layer, own in zip(config.layers, weights, strict=True)
        }
        for name in ("keys", "values") if paged else ():
            cache.buffers[name].fill_(torch.nan)
        self.tolerance, self._rng = tolerance, random.Random(0)
        self._given, self._row_tokens, self._tokens_of, self._known = {}, {}, {}, {}
        self._remember((), Expected(tuple(Reference.zero(config, w, False) for w in weights), 0))

    # What a request should hold.

    def tokens(self, request):
        """The ids of the tokens that the request should hold."""
        return list(self._tokens_of[self.expected[request]])

    def expect(self, tokens):
        """What any request should hold after these tokens."""
        tokens = tuple(tokens)
        known = next(n for n in range(len(tokens), -1, -1) if tokens[:n] in self._known)
        start = self._known[tokens[:known]]
        if known == len(tokens):
            return start
        layers = [Reference(*(oracle and oracle.copy() for oracle in own)) for own in start.layers]
        for reference, inputs in zip(layers, self.inputs(tokens[known:]), strict=False):
            for oracle in filter(None, reference):
                oracle.extend(*inputs)
        return self._remember(tokens, Expected(tuple(layers), len(tokens)))

    def assume(self, request, tokens):
        """Note that a call made on the cache itself has left the request with these tokens."""
        self.expected[request] = self.expect(tokens)

    def _remember(self, tokens, expected):
        self._tokens_of[expected], self._known[tokens] = tokens, expected
        return expected

    # Adding requests.

    def allocate(self, *requests, slot=None):
        super().allocate(*requests, slot=slot)
        for request in requests:
            self.assume(request, [])

    def plant(self, request, tokens):
        """Add a request that holds these tokens. They are not run, which spares the interpreter."""
        self.allocate(request)
        state, expected = self.cache.read(request), self.expect(tokens)
        for index, reference in enumerate(expected.layers):
            state.conv[index], state.ssm[index] = reference.exact.conv, reference.exact.ssm
        if self.attention_layers:
            keys, values = self.upload(self._keys_and_values(tokens))
            state = replace(state, keys=keys, values=values)
        self.write(request, replace(state, num_tokens=len(tokens)), expected)

    def reuse(self, request, tokens, **options):
        """Add a request from the longest stored prefix of `tokens`, and return that length."""
        found = self.cache.allocate_from_prefix(request, tokens, **options)
        self.assume(request, tokens[:found])
        return found

    # Running steps.

    def extend(self, request, tokens, **options):
        return self.step([Extend(request, len(tokens), **options)], tokens={request: tokens})

    def verify(self, request, tokens, count, parents=None, *, on_device=False, **options):
        """Verify these tokens and keep `count`. For a tree, a count is its leaf plus one."""
        row = Verify(request, len(tokens), parents, **options)
        return self.step([row], [count], tokens={request: tokens}, on_device=on_device)

    def step(self, rows, counts=(), *, tokens=None, frame=None, on_device=False):
        trial = self.run(self.begin(rows, frame, tokens=tokens))
        if trial.waiting:
            self.promote(trial, counts, on_device=on_device)
        return trial

    def begin(self, rows, frame=None, *, tokens=None):
        """`tokens` maps requests to the ids of their rows."""
        self._given = dict(tokens or {})
        return super().begin(rows, frame)

    def draw(self, request, count):
        tokens = self._given.pop(request, None) or self._rng.choices(range(POISON), k=count)
        self._row_tokens[request] = tuple(tokens)
        return self.inputs(tokens)

    def inputs(self, tokens):
        """Each layer's inputs for these ids, on the CPU. The attention layers come last."""
        return [cut(table, torch.tensor(tokens, dtype=torch.int64)) for table in self._tables]

    def forward(self, step, inputs):
        cache, mixers, positions = self.cache, [], self.cache.positions(step)
        for (layer, weights), own in zip(self.weights.items(), inputs, strict=False):
            out = cache.forward(step, layer, weights, *own)
            mixers.append((cache.buffers["convolved"][: len(out)].clone(), out))
        layers = zip(self.attention_layers, inputs[len(mixers) :], strict=True)
        return StepResults(mixers, [cache.attend(step, n, *own) for n, own in layers], positions)

    # Checking.

    def judge(self, trial, results):
        outputs = [out.cpu() for out in (*(out for _, out in results.mixers), *results.attention)]
        positions, first = results.positions.cpu(), 0
        served = torch.zeros(len(positions), dtype=torch.bool)
        for row in trial.rows:
            if row.request not in trial.dropped:
                served[first : first + row.width] = True
                for path in _paths_to_leaves(row):
                    places = [first + node for node in path]
                    self._judge_path(row, path, positions[places], [x[places] for x in outputs])
            first += row.width
        assert not any(x[~served].any() for x in (positions, *outputs)), "padding must give zero"
        super().judge(replace(trial, inputs=trial.inputs[: len(self.weights)]), results.mixers)
        return trial

    def follow(self, row, inputs, results):
        past, own = self._tokens_of[self.expected[row.request]], self._row_tokens[row.request]
        after = super().follow(row, inputs, results)
        paths = _paths(row) if isinstance(row, Verify) else [range(row.width)]
        for path, expected in zip(paths, after, strict=True):
            self._remember((*past, *(own[node] for node in path)), expected)
        return after

    def _judge_path(self, row, path, positions, outputs):
        past = self.tokens(row.request)
        own = [self._row_tokens[row.request][node] for node in path]
        wanted = list(range(len(past), len(past) + len(own)))
        assert positions.tolist() == wanted, f"the positions of {row} are wrong"
        sound = own.index(POISON) if POISON in own else len(own)
        assert all(out[sound:].isnan().all() for out in outputs), "NaN must reach its descendants"
        recurrent = len(self.weights)
        if self._all_float32():
            layers = self.expected[row.request].layers
            for reference, inputs, out in zip(
                layers, self.inputs(own[:sound]), outputs, strict=False
            ):
                self._require_close(out[:sound], reference.exact.copy().extend(*inputs), row)
        seen = self.inputs(past + own[:sound])[recurrent:] if self.attention_layers else []
        for inputs, out in zip(seen, outputs[recurrent:], strict=True):
            self._require_close(out[:sound], _attend(self.config.attention, *inputs, sound), row)

    def check_state(self, what, state, expected):
        self._check_recurrent(what, replace(state, keys=None, values=None), expected)
        if self.attention_layers:
            keys, values = self._keys_and_values(self._tokens_of[expected])
            assert torch.equal(state.keys.cpu(), keys), f"the keys of {what} are wrong"
            assert torch.equal(state.values.cpu(), values), f"the values of {what} are wrong"

    def check_slot(self, slot, tokens):
        """Check that a slot, such as a checkpoint's, holds the state after exactly these tokens."""
        conv, ssm = (self.cache.buffers[name][:, slot] for name in ("conv", "ssm"))
        state = RequestState(conv, ssm, len(tokens))
        self._check_recurrent(f"slot {slot}", state, self.expect(tokens))

    def check_idle(self):
        """Check that no request is left, and that every slot and page has come back."""
        assert not self.cache.requests
        assert self.cache.free_slots == self.config.num_slots
        if self.attention_layers:
            assert self.cache.free_pages == self.config.num_pages

    def _check_recurrent(self, what, state, expected):
        super().check_state(what, state, expected)
        if self._all_float32():
            for reference, ssm in zip(expected.layers, state.ssm, strict=True):
                self._require_close(ssm, reference.exact.ssm, what)

    def _all_float32(self):
        """Other mixers are left to the numerical contract, which allows for their rounding."""
        return self.config.dtype == self.config.state_dtype == torch.float32

    def _keys_and_values(self, tokens):
        _, keys, values = zip(*self.inputs(tokens)[len(self.weights) :], strict=True)
        return torch.stack(keys), torch.stack(values)

    def _require_close(self, actual, exact, what):
        error = relative_error(actual, exact)
        assert error < self.tolerance, f"{what} is wrong: its relative error is {error:.2e}"


def _paths(row):
    """For each node of the row, the nodes from the root down to it."""
    paths = []
    for node, parent in enumerate(parents_of(row)):
        paths.append([*(paths[parent] if parent >= 0 else []), node])
    return paths


def _paths_to_leaves(row):
    if row.parents is None:
        return [range(row.width)]
    return [path for path in _paths(row) if path[-1] not in row.parents]


def _attend(attention, q, k, v, count):
    """The outputs of the last `count` tokens, from a dense softmax in float64."""
    q, k, v = (values.double().transpose(0, 1) for values in (q, k, v))
    k, v = (values.repeat_interleave(len(q) // len(k), 0) for values in (k, v))
    places = torch.arange(k.shape[1])
    distance = places[-count:, None] - places
    hidden = (distance < 0) | (distance >= (attention.sliding_window or len(places)))
    scores = q[:, -count:] @ k.mT * (attention.scale or attention.head_dim**-0.5)
    return (scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v).transpose(0, 1)


#: The tokens that `start_request` leaves in request "a".
STARTED = text(21) + text(4, 1)[:3] + text(4, 2)[:2]


def start_request(driver):
    """Add request "a" and run three steps, after which some of its tokens are still in its ring."""
    driver.allocate("a")
    driver.extend("a", text(21))
    driver.verify("a", text(4, 1), 3)
    driver.verify("a", text(4, 2), 2)
    return driver


def continue_request(driver):
    """Run three more steps of request "a", and return every layer's outputs."""
    trials = driver.verify("a", text(4, 3), 1), driver.verify("a", text(4, 4), 4)
    return torch.cat([t.outputs["a"].flatten(0, 1) for t in (*trials, driver.extend("a", [7]))])


def assert_same_state(state, other):
    assert (state.num_tokens, state.origin) == (other.num_tokens, other.origin)
    for name in ("conv", "ssm", "keys", "values"):
        torch.testing.assert_close(getattr(state, name), getattr(other, name), rtol=0, atol=0)
