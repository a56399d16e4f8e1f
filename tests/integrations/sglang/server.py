"""Start SGLang's server as the README does, ask it over HTTP, and save what comes back.

python -m tests.integrations.sglang.server CASE CHECKPOINTS RESULT.json PORT
"""

import json
import os
import random
import sys
from pathlib import Path

from tests.integrations.engines.server import call, start
from tests.integrations.engines.traffic import ALPHABET, prompt_lengths
from tests.integrations.sglang.cases import CASES, TRACK
from tests.integrations.sglang.traffic import record

NEW_TOKENS = 32


def main(name, checkpoints, file, port):
    dtype = os.environ["SGLANG_MAMBA_CONV_DTYPE"]
    options = CASES[name].engine_options(checkpoints) | {"dtype": dtype, "port": port}
    server = start([sys.executable, "-m", "sglang.launch_server"], options)

    chance = random.Random(0)
    prompts = [chance.choices(range(ALPHABET), k=length) for length in prompt_lengths(TRACK)]
    sampling = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    body = {"input_ids": prompts, "sampling_params": sampling, "return_logprob": True}
    answers = json.load(call(port, "/generate", body))
    requests = {
        f"http-{i}/logprobs": record(prompt, NEW_TOKENS, answer)
        for i, (prompt, answer) in enumerate(zip(prompts, answers, strict=True))
    }
    file.write_text(json.dumps({"dtype": dtype, "complete": True, "requests": requests}))
    server.terminate()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4]))
