"""Start one engine, send it the same requests as every other, and save what comes back.

python -m tests.integrations.vllm.traffic CASE CHECKPOINTS RESULT.json PORT
"""

import asyncio
import sys
from collections import Counter
from pathlib import Path

from benchmarks.engines.vllm import skip_autotuning
from tests.integrations.engines import traffic
from tests.integrations.engines.traffic import ALPHABET, RETRACTED
from tests.integrations.vllm.cases import CASES, PLAIN_MLA
from tests.integrations.vllm.probe import Probe, spoil


class Traffic(traffic.Traffic):
    """It steps the engine itself, so the batches do not depend on any timing."""

    WAVES = (*traffic.Traffic.WAVES, "short_tails", "retractions_at_a_boundary")

    def __init__(self, engine, probe, logprobs, records):
        super().__init__(probe.block_size, logprobs, records)
        self.engine, self.probe, self.queues = engine, probe, {}

    async def serve(self, wave):
        task = asyncio.create_task(getattr(self, wave)())
        while not task.done():
            for _ in range(8):  # until every request that can be sent has been
                await asyncio.sleep(0)
            for output in self.engine.step() if self.engine.has_unfinished_requests() else ():
                self.queues[output.request_id].put_nowait(output)
        task.result()

    async def generate(self, name, prompt, count, on_tokens):
        from vllm import SamplingParams

        sampling = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        sampling.detokenize, sampling.logprobs = False, 0 if self.logprobs else None
        self.queues[name] = queue = asyncio.Queue()
        inner_name = self.engine.add_request(name, {"prompt_token_ids": prompt}, sampling)
        tokens, accepted, inner_checkpoints, finish = [], Counter(), 0, None
        while not finish:
            if (update := await queue.get()) is None:
                finish = "abort"
                break
            output, (answer,) = update, update.outputs
            if tokens:
                kept = len(answer.token_ids) - len(tokens)
                accepted[kept - 1] += 1
                inner_checkpoints += 1 < -(len(prompt) + len(tokens) - 1) % self.interval <= kept
            tokens, finish = list(answer.token_ids), answer.finish_reason
            on_tokens(len(tokens))
        return {
            "prompt": prompt,
            "asked": count,
            "tokens": tokens,
            "logprobs": [e[t].logprob for t, e in zip(tokens, answer.logprobs or (), strict=False)],
            "finish": finish,
            "cached": output.num_cached_tokens,
            "retractions": self.probe.preemptions[inner_name],
            "accepted": [accepted[n] for n in range(max(accepted, default=0) + 1)],
            "inner_checkpoints": inner_checkpoints,
        }

    def abort(self, name):
        self.engine.abort_request([name])
        self.queues[name].put_nowait(None)

    async def short_tails(self):
        """Prompts that end just past a kept state, twice, so that their tails run as decoding."""

        async def repeat(i, prompt):
            await self.ask(f"tail-{i}", prompt, 6)
            await self.ask(f"tail_hit-{i}", prompt, 12)

        prompts = [self.text(self.interval + tail) for tail in (1, 2, 3, 18)]
        await asyncio.gather(*map(repeat, range(len(prompts)), prompts))

    async def retractions_at_a_boundary(self):
        """These resume from states that were kept while they were decoded."""

        async def converse(i):
            history = await self.ask(f"{RETRACTED}-late{i}", self.text(self.interval - 3 - i), 32)
            await self.ask(f"decode_hit-late{i}", [*history[: self.shared], ALPHABET], 12)

        await asyncio.gather(*map(converse, range(4)))


def mend_plain_mla():
    """That back end says that it writes into a given output, and then refuses one."""
    from vllm.v1.attention.backends.mla.prefill.cpu_sdpa import CPUSDPAMLAPrefillBackend

    CPUSDPAMLAPrefillBackend.supports_out = lambda self: False


def main(name, checkpoints, file):
    import vllm

    skip_autotuning()
    if CASES[name].options.items() >= PLAIN_MLA.items():
        mend_plain_mla()
    case, result = CASES[name], traffic.Result(file, checkpoints.name)
    engine = vllm.LLM(**case.engine_options(checkpoints)).llm_engine
    probe = Probe(engine)
    spoil(case.fault)
    result.save("start")
    for logprobs in (True, False):
        waves = Traffic(engine, probe, logprobs, result.requests)
        for wave in waves.WAVES:
            asyncio.run(waves.serve(wave))
            result.save(f"{wave}, logprobs={logprobs}", **probe.facts())
    result.save("end", complete=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
