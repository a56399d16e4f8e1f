import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from hybridstate.cli import main
from tests.harness.tiny_models import greedy, tiny_head, tiny_model, transformers
from tests.integrations.transformers.test_mtp import save_checkpoint

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Laid out as Qwen3.5's are: a vision wrapper, with MTP weights and a tokenizer."""
    from tokenizers.pre_tokenizers import ByteLevel

    folder = tmp_path_factory.mktemp("checkpoint")
    save_checkpoint(folder, "qwen3_5_vision", tiny_head("qwen3_5_vision", "cpu"))
    letters = sorted(ByteLevel.alphabet())
    tokenizer = transformers.Qwen2Tokenizer({c: n for n, c in enumerate(letters)}, merges=[])
    tokenizer.chat_template = (
        "{% for turn in messages %}<{{ turn.content }}>{% endfor %}"
        "{% if enable_thinking is false %}!{% endif %}"
    )
    tokenizer.save_pretrained(folder)
    transformers.GenerationConfig(do_sample=True, top_k=1).save_pretrained(folder)
    return str(folder)


def answer(checkpoint, text):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    return tokenizer.decode(greedy(tiny_model("qwen3_5_vision"), [tokenizer(text).input_ids], 6)[0])


def run_script(name, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [name, *arguments])
        patch.setattr(sys, "path", list(sys.path))
        runpy.run_path(str(ROOT / name), run_name="__main__")


@pytest.mark.parametrize("draft", ["suffix", "mtp", "none", "model"])
def test_generate_prints_the_plain_text(draft, checkpoint, capsys):
    choice = ["--draft-model", checkpoint] if draft == "model" else ["--draft", draft]
    options = ["--prompt", "one", "--prompt", "two", "--max-new-tokens", "6", "--device", "cpu"]
    assert main(["generate", checkpoint, *choice, *options]) == 0
    printed = capsys.readouterr()
    assert printed.out == f"{answer(checkpoint, 'one')}\n\n{answer(checkpoint, 'two')}\n"
    assert "acceptance length" in printed.err


def test_generate_applies_the_chat_template_and_samples(checkpoint, capsys):
    command = ["generate", checkpoint, "--prompt", "one", "--chat", "--max-new-tokens", "6"]
    texts = []
    for options in (["--top-k", "1"], ["--seed", "1"], ["--seed", "1"]):
        assert main([*command, "--device", "cpu", "--temperature", "1", *options]) == 0
        texts.append(capsys.readouterr().out.removesuffix("\n"))
    assert answer(checkpoint, "<one>") == texts[0] != texts[1] == texts[2]


def test_generate_takes_a_system_prompt_a_thinking_switch_and_a_stop(checkpoint, capsys):
    command = ["generate", checkpoint, "--prompt=one", "--max-new-tokens=6", "--device=cpu"]
    whole = answer(checkpoint, "<be><one>!")
    stop = next(letter for letter in whole[1:] if letter.isascii() and letter != whole[0])
    assert main([*command, "--system=be", "--no-thinking", f"--stop={stop}", "--stop=never"]) == 0
    assert capsys.readouterr().out == whole[: whole.index(stop)] + "\n"


def test_generate_compiles_the_model_and_its_drafter(checkpoint, capsys, monkeypatch):
    def noting(module, method, args, kwargs):
        regions.add(type(module).__name__)
        return getattr(module, method)(*args, **kwargs)

    regions = set()
    monkeypatch.setattr(
        "hybridstate.integrations.transformers.regions._compiled_call", lambda: noting
    )
    command = ["generate", checkpoint, "--prompt=one", "--max-new-tokens=6", "--device=cpu"]
    assert main([*command, "--draft=mtp", "--compile"]) == 0
    assert capsys.readouterr().out == answer(checkpoint, "one") + "\n"
    assert {"Qwen3_5DecoderLayer", "MTPHead"} <= regions


def test_generate_prints_samples_with_their_logprobs(checkpoint, capsys):
    def lines(*options):
        command = ["generate", checkpoint, "--prompt", "one", "--max-new-tokens", "6"]
        assert main([*command, "--device", "cpu", "--model-sampling", *options]) == 0
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    (likeliest,) = lines("--json", "--adapt-width")
    assert (likeliest["text"], likeliest["finish_reason"]) == (answer(checkpoint, "one"), "length")
    options = ["--top-k", "0", "--min-p", "0.01", "--presence-penalty", "1.5", "--logprobs", "2"]
    first, second = lines(*options, "--samples", "2", "--seed", "0")
    assert first["tokens"] != second["tokens"]
    assert [len(entry) for entry in second["top_logprobs"]] == [2] * len(second["logprobs"])
    end = second["tokens"][2]
    (again,) = lines(*options, "--seed", str(second["seed"]), "--stop-token", str(end))
    assert (again["tokens"], again["finish_reason"]) == (second["tokens"][:3], "stop")


@pytest.mark.parametrize(
    "options, message",
    [
        (["--prompt", "one"], "cannot load"),
        (["--prompt", "one", "--top-p", "0.5"], "--temperature"),
        (["--prompt", "one", "--samples", "2"], "--temperature"),
        (["--prompt", "one", "--presence-penalty", "3"], "presence_penalty"),
        (["--prompt", "one", "--temperature", "nan"], "temperature"),
        (["--prompt", "one", "--device", "abacus"], "abacus"),
    ],
)
def test_generate_explains_a_failure_in_one_line(options, message, tmp_path, capsys):
    assert main(["generate", str(tmp_path), *options]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_the_demo_runs_however_little_it_learns(capsys):
    assert main(["demo", "--seconds", "1"]) == 0
    printed, log = capsys.readouterr()
    assert "training" not in log
    assert "gave the same tokens" in printed
    assert "acceptance length" in printed
    assert "Qwen3.5-9B" in printed


def test_the_mtp_example(checkpoint, capsys):
    run_script("examples/qwen35_mtp.py", checkpoint, "one", "--device", "cpu", "--tokens", "6")
    assert answer(checkpoint, "<one>") in capsys.readouterr().out


def test_the_mtp_example_stops_at_the_tokenizers_end_of_turn(checkpoint, tmp_path, capsys):
    shutil.copytree(checkpoint, tmp_path, dirs_exist_ok=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    (first,) = greedy(tiny_model("qwen3_5_vision"), [tokenizer("<one>").input_ids], 1)[0]
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(first)
    tokenizer.save_pretrained(tmp_path)
    run_script("examples/qwen35_mtp.py", str(tmp_path), "one", "--device", "cpu", "--tokens", "6")
    assert "\n1 tokens" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["own_drafter", "trtllm_worker"])
def test_the_examples_that_check_themselves(name, capsys):
    run_script(f"examples/{name}.py")
    assert "same" in capsys.readouterr().out


def test_the_benchmark_measures_each_method(tmp_path):
    out = tmp_path / "result.json"
    options = ["--batches", "2", "--steps", "4", "--prompt-tokens", "8", "--device", "cpu"]
    run_script("benchmarks/generation.py", "--tiny", "--out", str(out), *options)
    report = json.loads(out.read_text())
    cells = {cell["method"]: cell for cell in report["cells"]}
    assert list(cells) == ["ring", "snapshot", "transformers", "plain"]
    assert all(cell["right_tokens"] for cell in cells.values())
    assert cells["ring"]["acceptance_length"] > cells["plain"]["acceptance_length"] == 1


def test_the_benchmark_of_attention_times_a_right_answer(capsys):
    run_script("benchmarks/attention.py", "--tiny")
    assert float(capsys.readouterr().out.split("x the floor, error")[1]) < 1e-2


def test_the_benchmark_measures_sampling_and_the_adaptive_width(tmp_path):
    out = tmp_path / "result.json"
    options = ["--batches", "1", "--steps", "1", "--prompt-tokens", "2", "--device", "cpu"]
    suites = ["--suites", "sampling", "width", "methods", "--chances=0.5", "--adaptive-steps=2"]
    suites += ["--methods", "ring", "ring-in-turn", "--no-largest"]
    run_script("benchmarks/generation.py", "--tiny", "--out", str(out), *options, *suites)
    report = json.loads(out.read_text())
    assert report["complete"] and not [cell for cell in report["cells"] if "error" in cell]
    assert all(cell.get("right_tokens", True) for cell in report["cells"])
    due = {"qwen / greedy ms at batch 1", "adaptive / plain at batch 1, chance 0.5"}
    assert {*due, "ring / ring-in-turn at batch 1"} <= report["ratios"].keys()
