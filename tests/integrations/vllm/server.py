"""Start `vllm serve` as the manual does, ask it with OpenAI's client, and save what comes back.

python -m tests.integrations.vllm.server CASE CHECKPOINTS RESULT.json PORT
"""

import random
import sys
from pathlib import Path

from tests.integrations.engines.server import HOST, start
from tests.integrations.engines.traffic import ALPHABET, Result, prompt_lengths
from tests.integrations.vllm.cases import CASES

NEW_TOKENS = 32


def main(name, checkpoints, file, port):
    from openai import OpenAI

    options = CASES[name].engine_options(checkpoints) | {"host": HOST, "port": port}
    model, result = options.pop("model"), Result(file, checkpoints.name)
    server = start([sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model], options)
    client, chance = OpenAI(base_url=f"http://{HOST}:{port}/v1", api_key="none"), random.Random(0)
    prompts = [chance.choices(range(ALPHABET), k=length) for length in prompt_lengths(64)]
    reply = client.completions.create(
        model=model,
        prompt=prompts,
        max_tokens=NEW_TOKENS,
        temperature=0,
        logprobs=0,
        extra_body={"return_token_ids": True, "return_tokens_as_token_ids": True},
    )
    for choice in reply.choices:
        result.requests[f"http-{choice.index}/logprobs"] = {
            "prompt": prompts[choice.index],
            "asked": NEW_TOKENS,
            "tokens": choice.token_ids,
            "logprobs": choice.logprobs.token_logprobs,
            "accepted": [],
        }
    result.save("end", complete=True)
    server.terminate()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4]))
