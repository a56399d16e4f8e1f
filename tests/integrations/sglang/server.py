"""Start SGLang's server as the README does, ask it over HTTP, and save what comes back.

python -m tests.integrations.sglang.server CASE CHECKPOINTS RESULT.json PORT
"""

import json
import os
import random
import subprocess
import sys
import time
from http.client import HTTPConnection
from pathlib import Path

from tests.integrations.sglang.cases import CASES, OPTIONS
from tests.integrations.sglang.traffic import ALPHABET, LENGTHS, record

NEW_TOKENS = 32


def flags(options):
    for name, value in options.items():
        yield f"--{name.replace('_', '-')}"
        if value is not True:
            yield from map(str, value if isinstance(value, list) else [value])


def call(port, path, body=None):
    connection = HTTPConnection(OPTIONS["host"], port)
    method, text = ("GET", None) if body is None else ("POST", json.dumps(body))
    connection.request(method, path, text, {"Content-Type": "application/json"})
    return connection.getresponse()


def is_ready(port):
    try:
        return call(port, "/health").status == 200
    except ConnectionError:
        return False


def main(name, checkpoints, file, port):
    dtype = os.environ["SGLANG_MAMBA_CONV_DTYPE"]
    options = CASES[name].engine_options(checkpoints) | {"dtype": dtype, "port": port}
    server = subprocess.Popen([sys.executable, "-m", "sglang.launch_server", *flags(options)])
    while not is_ready(port):
        assert server.poll() is None, "the server ended"
        time.sleep(0.5)

    chance = random.Random(0)
    prompts = [chance.choices(range(ALPHABET), k=length) for length in LENGTHS]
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
