"""Chat with a Qwen3.5 or Qwen3-Next checkpoint, drafting with its own MTP layer.

python examples/qwen35_mtp.py Qwen/Qwen3.5-9B "Why is the sky blue?"
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hybridstate.integrations.transformers import generate, load_mtp
from hybridstate.spec import MTPDrafter, Stats

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model", help="a folder, or a repository on the hub")
parser.add_argument("question")
parser.add_argument("--tokens", type=int, default=256)
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model = AutoModelForCausalLM.from_pretrained(arguments.model).to(arguments.device)
turns = [{"role": "user", "content": arguments.question}]
prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)

stats = Stats()
drafter = MTPDrafter(load_mtp(model), depth=3)  # top_k=2 would draft trees
# A small checkpoint's config names only the end of a text. Its tokenizer names the end of a turn.
ends = model.generation_config.eos_token_id
ends = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None}
(answer,) = generate(model, [prompt], arguments.tokens, drafter, stats=stats, stop_tokens=ends)
print(tokenizer.decode(answer, skip_special_tokens=True))
print(f"{stats.new_tokens} tokens, acceptance length {stats.acceptance_length:.2f}")
