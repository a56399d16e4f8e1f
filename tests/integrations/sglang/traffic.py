"""Start one engine, send it the same requests as every other, and save what comes back.

python -m tests.integrations.sglang.traffic CASE CHECKPOINTS RESULT.json PORT
"""

import asyncio
import json
import os
import random
import sys
import time
from pathlib import Path

from tests.integrations.sglang.cases import CASES, CHUNK, NO_BUFFER, TRACK
from tests.integrations.sglang.probe import RETRACTED

ALPHABET = 8
#: Prompts that end before, on and after a tracked state; the last takes three chunks.
LENGTHS = (1, 3, TRACK + 6, CHUNK, 2 * CHUNK + TRACK + 5)
#: Prompts that decoding takes across a tracked state, from different distances. There are
#: many, since that state is inside an accepted draft only now and then.
BEFORE_TRACKING = (38, 45, 52, *range(57, 63), *range(57, 63), *range(57, 63), *range(57, 63))


def record(prompt, count, answer):
    meta = answer["meta_info"]
    return {
        "prompt": prompt,
        "asked": count,
        "tokens": list(answer["output_ids"]),
        "logprobs": [entry[0] for entry in meta.get("output_token_logprobs") or ()],
        "finish": meta["finish_reason"]["type"],
        "cached": meta.get("cached_tokens", 0),
        "retractions": meta.get("num_retractions", 0),
        "accepted": meta.get("spec_correct_drafts_histogram") or [],
    }


class Traffic:
    """Requests with logprobs, or without: SGLang takes other paths then, and mixes chunks."""

    def __init__(self, engine, case, logprobs, records):
        self.engine, self.logprobs, self.records = engine, logprobs, records
        self.chance = random.Random(logprobs)
        # An error is plainest just after the kept state. A drafter's cache wants one token more,
        # and no_buffer keeps a request's last state alone.
        self.shared = None if case.options == NO_BUFFER else TRACK + 1

    def text(self, length):
        return [self.chance.randrange(ALPHABET) for _ in range(length)]

    async def ask(self, name, prompt, count, on_first_tokens=None):
        name = f"{name}/{'logprobs' if self.logprobs else 'tokens'}"
        stream = await self.engine.async_generate(
            input_ids=prompt,
            sampling_params={"temperature": 0, "max_new_tokens": count, "ignore_eos": True},
            return_logprob=self.logprobs,
            rid=name,
            stream=True,
        )
        async for answer in stream:
            if on_first_tokens and len(answer["output_ids"]) >= 6:
                on_first_tokens(name)
                on_first_tokens = None
        self.records[name] = record(prompt, count, answer)
        return prompt + self.records[name]["tokens"]

    async def prompts_and_their_prefixes(self):
        """The second round starts from states that the first round's prompts left behind."""
        prompts = [self.text(length) for length in LENGTHS]
        await asyncio.gather(
            *(self.ask(f"prompt-{i}", p, 40 - 6 * i) for i, p in enumerate(prompts))
        )
        await asyncio.gather(
            *(
                # No answer starts with ALPHABET, so the shared prefix ends with the prompt.
                self.ask(f"prompt_hit-{i}", [*p, ALPHABET], 12)
                for i, p in enumerate(prompts)
                if len(p) > TRACK
            )
        )

    async def conversations(self):
        """Each second turn starts from a state that was kept while the first was decoded."""

        async def converse(i, length):
            history = await self.ask(f"turn-{i}", self.text(length), TRACK + 6 - length)
            await self.ask(f"decode_hit-{i}", [*history[: self.shared], ALPHABET], 12)

        await asyncio.gather(*map(converse, range(len(BEFORE_TRACKING)), BEFORE_TRACKING))

    async def retractions(self):
        await asyncio.gather(
            *(self.ask(f"{RETRACTED}-{i}", self.text(20 + 11 * i), 32) for i in range(4))
        )

    async def aborts(self):
        """A newcomer takes each aborted request's place, beside others that decode on."""
        abort = self.engine.tokenizer_manager.abort_request

        async def replace(i, doomed, newcomer):
            await self.ask(f"aborted-{i}", doomed, 900, on_first_tokens=abort)
            await self.ask(f"newcomer-{i}", newcomer, 12)

        await asyncio.gather(
            *(self.ask(f"bystander-{i}", self.text(9), 48) for i in range(2)),
            *(replace(i, self.text(5 + i), self.text(1 + 20 * i)) for i in range(2)),
        )


def main(name, checkpoints, file, port):
    import sglang

    case, start = CASES[name], time.monotonic()
    dtype = os.environ["SGLANG_MAMBA_CONV_DTYPE"]
    result = {"dtype": dtype, "complete": False, "seconds": {}, "requests": {}}

    def save(stage):
        result["seconds"][stage] = round(time.monotonic() - start)
        file.with_suffix(".partial").write_text(json.dumps(result))
        file.with_suffix(".partial").replace(file)

    engine = sglang.Engine(**case.engine_options(checkpoints), dtype=dtype, nccl_port=port)
    save("start")
    for logprobs in (True, False):
        traffic = Traffic(engine, case, logprobs, result["requests"])
        for wave in ("prompts_and_their_prefixes", "conversations", "retractions", "aborts"):
            engine.loop.run_until_complete(getattr(traffic, wave)())
            save(f"{wave}, logprobs={logprobs}")
    engine.flush_cache()  # the probe's cue
    result |= json.loads(Path(os.environ["PROBE_COUNTS"]).read_text()) | {"complete": True}
    save("end")
    engine.shutdown()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4]))
