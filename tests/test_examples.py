"""The examples that need nothing but the core."""

import re
import runpy
from pathlib import Path

import torch

EXAMPLES = Path(__file__).parents[1] / "examples"


def printed(name, capsys):
    torch.manual_seed(0)
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return capsys.readouterr().out


def test_quickstart(capsys):
    found = re.findall(r"length (\d+), error (\S+)", printed("quickstart.py", capsys))
    assert [length for length, _ in found] == ["100", "102", "105"]
    # The oracle convolves for itself here, so an input may round the other way in bf16.
    assert all(float(error) < 1e-3 for _, error in found)


def test_engine(capsys):
    text = printed("engine.py", capsys)
    plain, drafting = map(int, re.findall(r"265 tokens in (\d+) steps", text))
    assert plain / 4 < drafting < plain * 0.8
    assert "same tokens" in text
