"""Each version of the state file opens whole, and is checked for damage."""

import hashlib
import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from hybridstate import RequestState, StateFileError
from hybridstate.state_file import VERSION

FILES = {n: Path(__file__).parent / f"data/state-v{n}.safetensors" for n in range(1, VERSION + 1)}
each_version = pytest.mark.parametrize("version", FILES)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def contents(path):
    with safe_open(path, "pt", backend="pread") as file:
        return file.get_tensors(), file.metadata()


def assert_is_the_sample(state):
    ramp = (torch.arange(256, device="cpu", dtype=torch.float32) % 251 - 125) / 4
    keys = ramp[:48].half().view(1, 3, 1, 16)
    expected = ramp[:144].bfloat16().view(1, 48, 3), ramp.view(1, 1, 16, 16), keys, -keys
    found = state.conv, state.ssm, state.keys, state.values
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    origin = {"mixer": "GatedDelta", "double_beta": "false", "layers": "[0]"}
    assert (state.num_tokens, state.origin) == (3, origin | {"attention_layers": "[1]"})


@each_version
def test_a_file_opens_whole(version):
    assert contents(FILES[version])[1]["version"] == str(version)
    assert_is_the_sample(RequestState.load(FILES[version]))


@each_version
def test_a_changed_byte_or_a_cut_is_refused(version, path):
    def refused(content, match=None):
        path.write_bytes(content)
        with pytest.raises(StateFileError, match=match):
            RequestState.load(path)

    good = FILES[version].read_bytes()
    end = 8 + int.from_bytes(good[:8], "little")
    for place in [*range(end), *range(end, len(good), 37), len(good) - 1]:
        refused(good[:place] + bytes([good[place] ^ 1]) + good[place + 1 :])
    for place in (*range(10), end - 1, end, end + 1024, len(good) - 1):
        refused(good[:place], "truncated")
    refused(good + b"\0", "damaged")
    refused(good.decode("latin-1").encode(), "damaged")  # An editor saved it as text.


def test_the_checksum_of_a_new_file_is_the_documented_one(path):
    RequestState.load(FILES[1]).save(path)
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    entries = json.loads(content[8:end])
    metadata = entries.pop("__metadata__")
    recorded = metadata.pop("sha256")
    forms = {name: [entry["dtype"], entry["shape"]] for name, entry in entries.items()}
    text = json.dumps([metadata, forms], sort_keys=True, separators=(",", ":"))
    data = (content[end:][slice(*entries[name]["data_offsets"])] for name in sorted(entries))
    assert recorded == hashlib.sha256(text.encode() + b"".join(data)).hexdigest()
    assert recorded == contents(FILES[VERSION])[1]["sha256"]


def test_a_file_that_safetensors_saves_again_still_loads(path):
    tensors, metadata = contents(FILES[2])
    for _ in range(5):  # safetensors orders the metadata anew each time.
        save_file(tensors, path, metadata)
        assert_is_the_sample(RequestState.load(path))
    tensors, metadata = contents(FILES[1])
    save_file(tensors, path, metadata | {"saved": "again"})
    with pytest.raises(StateFileError, match="safetensors saved it again"):
        RequestState.load(path)


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors, _: tensors.update(conv=tensors["conv"].view(torch.float16)),
        lambda tensors, _: tensors.update(ssm=tensors["ssm"].view(1, 2, 8, 16)),
        lambda tensors, _: tensors.update(keys=tensors["values"], values=tensors["keys"]),
        lambda tensors, _: [tensors.pop(name) for name in ("keys", "values")],
        lambda _, metadata: metadata.pop("origin"),
        lambda _, metadata: metadata.update(version="1"),
    ],
    ids=["dtype", "shape", "names", "no-keys", "no-origin", "version"],
)
def test_the_checksum_covers_what_the_bytes_mean(change, path):
    tensors, metadata = contents(FILES[2])
    change(tensors, metadata)
    save_file(tensors, path, metadata)
    with pytest.raises(StateFileError, match="checksum does not match"):
        RequestState.load(path)


def test_a_loaded_state_does_not_follow_its_file(path):
    path.write_bytes(FILES[2].read_bytes())
    state = RequestState.load(path)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_is_the_sample(state)


def test_tensors_that_share_memory_are_saved(path):
    state = RequestState.load(FILES[2])
    replace(state, values=state.keys).save(path)
    assert torch.equal(RequestState.load(path).values, state.keys)


def test_a_new_file_has_the_usual_permissions(path):
    RequestState.load(FILES[2]).save(path)
    path.with_name("usual").touch()
    assert path.stat().st_mode == path.with_name("usual").stat().st_mode
    assert sorted(os.listdir(path.parent)) == [path.name, "usual"]


def test_a_state_that_does_not_fit_in_memory_says_so(monkeypatch):
    def no_memory(*arguments, **options):
        raise MemoryError

    monkeypatch.setattr("hybridstate.state_file.safe_open", no_memory)
    with pytest.raises(StateFileError, match=r"state-v2.*does not fit in the free memory"):
        RequestState.load(FILES[2])
