"""The requests that every engine gets, and the file in which its answers are kept."""

import asyncio
import json
import random
import time

ALPHABET = 8
#: Requests whose names start with this are preempted every few steps.
RETRACTED = "retracted"
#: Prompts that decoding takes across a kept state, from these distances. There are many, since
#: that state is inside an accepted draft only now and then.
DISTANCES = (26, 19, 12, *[*range(7, 1, -1)] * 4)


def prompt_lengths(interval):
    """They end before, on and after a kept state. The last takes three chunks of two intervals."""
    return 1, 3, interval + 6, 2 * interval, 5 * interval + 5


class Result:
    """It is saved after each stage, so an engine that is stopped leaves what it had."""

    def __init__(self, file, dtype):
        self.file, self.start, self.requests = file, time.monotonic(), {}
        self.fields = {"dtype": dtype, "complete": False, "seconds": {}, "requests": self.requests}

    def save(self, stage, **fields):
        self.fields |= fields
        self.fields["seconds"][stage] = round(time.monotonic() - self.start)
        self.file.with_suffix(".partial").write_text(json.dumps(self.fields))
        self.file.with_suffix(".partial").replace(self.file)


class Traffic:
    """Requests with logprobs or without, to an engine that keeps a state every `interval` tokens.

    A subclass has `abort(name)`, and `generate(name, prompt, count, on_tokens)`, which calls
    `on_tokens` with the answer's length so far and returns its record.
    """

    WAVES = ("prompts_and_their_prefixes", "conversations", "retractions", "aborts")

    def __init__(self, interval, logprobs, records):
        self.interval, self.logprobs, self.records = interval, logprobs, records
        self.chance = random.Random(logprobs)
        # An error is plainest just after the kept state. A drafter's cache wants one token more.
        self.shared = interval + 1

    def text(self, length):
        return [self.chance.randrange(ALPHABET) for _ in range(length)]

    async def ask(self, name, prompt, count, abort=False):
        name = f"{name}/{'logprobs' if self.logprobs else 'tokens'}"

        def on_tokens(length):
            nonlocal abort
            if abort and length >= 6:
                abort = False
                self.abort(name)

        self.records[name] = await self.generate(name, prompt, count, on_tokens)
        return prompt + self.records[name]["tokens"]

    async def prompts_and_their_prefixes(self):
        """The second round starts from states that the first round's prompts left behind."""
        prompts = [self.text(length) for length in prompt_lengths(self.interval)]
        await asyncio.gather(
            *(self.ask(f"prompt-{i}", p, 40 - 6 * i) for i, p in enumerate(prompts))
        )
        await asyncio.gather(
            *(
                # No answer starts with ALPHABET, so the shared prefix ends with the prompt.
                self.ask(f"prompt_hit-{i}", [*p, ALPHABET], 12)
                for i, p in enumerate(prompts)
                if len(p) > self.interval
            )
        )

    async def conversations(self):
        """Each second turn starts from a state that was kept while the first was decoded."""

        async def converse(i, distance):
            prompt = self.text(self.interval - distance)
            history = await self.ask(f"turn-{i}", prompt, distance + 6)
            await self.ask(f"decode_hit-{i}", [*history[: self.shared], ALPHABET], 12)

        await asyncio.gather(*map(converse, range(len(DISTANCES)), DISTANCES))

    async def retractions(self):
        await asyncio.gather(
            *(self.ask(f"{RETRACTED}-{i}", self.text(20 + 11 * i), 32) for i in range(4))
        )

    async def aborts(self):
        """A newcomer takes each aborted request's place, beside others that decode on."""

        async def replace(i, doomed, newcomer):
            await self.ask(f"aborted-{i}", doomed, 900, abort=True)
            await self.ask(f"newcomer-{i}", newcomer, 12)

        await asyncio.gather(
            *(self.ask(f"bystander-{i}", self.text(9), 48) for i in range(2)),
            *(replace(i, self.text(5 + i), self.text(1 + 20 * i)) for i in range(2)),
        )
