"""Start one engine, send it the same requests as every other, and save what comes back.

python -m tests.integrations.sglang.traffic CASE CHECKPOINTS RESULT.json PORT
"""

import json
import os
import sys
from pathlib import Path

from tests.integrations.engines import traffic
from tests.integrations.sglang.cases import CASES, NO_BUFFER, TRACK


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


class Traffic(traffic.Traffic):
    """Without logprobs SGLang takes other paths, and mixes chunks."""

    def __init__(self, engine, case, logprobs, records):
        super().__init__(TRACK, logprobs, records)
        self.engine = engine
        if case.options == NO_BUFFER:  # which keeps a request's last state alone
            self.shared = None

    async def generate(self, name, prompt, count, on_tokens):
        stream = await self.engine.async_generate(
            input_ids=prompt,
            sampling_params={"temperature": 0, "max_new_tokens": count, "ignore_eos": True},
            return_logprob=self.logprobs,
            rid=name,
            stream=True,
        )
        async for answer in stream:
            on_tokens(len(answer["output_ids"]))
        return record(prompt, count, answer)

    def abort(self, name):
        self.engine.tokenizer_manager.abort_request(name)


def main(name, checkpoints, file, port):
    import sglang

    case, dtype = CASES[name], os.environ["SGLANG_MAMBA_CONV_DTYPE"]
    result = traffic.Result(file, dtype)
    engine = sglang.Engine(**case.engine_options(checkpoints), dtype=dtype, nccl_port=port)
    result.save("start")
    for logprobs in (True, False):
        waves = Traffic(engine, case, logprobs, result.requests)
        for wave in waves.WAVES:
            engine.loop.run_until_complete(getattr(waves, wave)())
            result.save(f"{wave}, logprobs={logprobs}")
    engine.flush_cache()  # the probe's cue
    result.save("end", complete=True, **json.loads(Path(os.environ["PROBE_COUNTS"]).read_text()))
    engine.shutdown()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4]))
