import hashlib
import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hybridstate import (
    Attention,
    CacheConfig,
    GatedDelta,
    KimiDelta,
    Mamba2,
    RequestState,
    StateFileError,
    StepError,
)
from hybridstate.testing import relative_error
from tests.harness.catalogue import Case, cases
from tests.harness.token_driver import (
    STARTED,
    TokenDriver,
    assert_same_state,
    continue_request,
    start_request,
)

VERSION_1 = Path(__file__).parent / "data" / "state-v1.safetensors"
GOOD = VERSION_1.read_bytes()
HEADER_END = 8 + int.from_bytes(GOOD[:8], "little")
GDN = GatedDelta(2, 2, 16, 16)


def config(mixer=GDN, layers=(0, 2), **options):
    options = {"dtype": torch.float32, "max_step_tokens": 32, **options}
    return CacheConfig(mixer, layers, max_requests=2, **options)


def new_cache(config):
    cache = Case(config)()
    cache.allocate("a")
    return cache


def started_state(config):
    return start_request(TokenDriver(Case(config)())).check("a")


def signed(header, data=GOOD[HEADER_END:]):
    """A version 1 file with this header and a right checksum, made as the documentation says."""
    text = json.dumps(header).encode()
    blank = len(text).to_bytes(8, "little") + text + data
    return blank.replace(b"0" * 64, hashlib.sha256(blank).hexdigest().encode(), 1)


def good_header(**metadata):
    header = json.loads(GOOD[8:HEADER_END])
    header["__metadata__"] |= {"sha256": "0" * 64, **metadata}
    return header


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


@pytest.fixture
def refused(path):
    """Asserts that a file of these bytes is refused."""

    def check(content, match=None):
        path.write_bytes(content)
        with pytest.raises(StateFileError, match=match):
            RequestState.load(path)

    return check


def test_a_file_of_the_first_version_goes_into_a_cache():
    state = RequestState.load(VERSION_1)
    hybrid = config(GatedDelta(1, 1, 16, 16), [0], attention=Attention([1], 1, 16), num_pages=2)
    cache = new_cache(hybrid)
    cache.write("a", state)
    assert torch.equal(cache.read("a").values, state.values.float())


@cases("recurrent-only", interpret=())
@pytest.mark.parametrize("mixer", [GDN, Mamba2(2, 16, 32), KimiDelta(2, 16, 32)], ids=str)
def test_a_saved_request_goes_on_like_one_left_alone(case, mixer, path):
    alone, loaded = (TokenDriver(Case(config(mixer), case.backend)()) for _ in range(2))
    start_request(alone).check("a").save(path)
    loaded.allocate("a")
    loaded.write("a", RequestState.load(path), loaded.expect(STARTED))
    assert_same_state(loaded.check("a"), alone.check("a"))
    assert relative_error(continue_request(loaded), continue_request(alone)) < 2e-6


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_any_tensors_come_back_and_safetensors_reads_them(dtype, path):
    ssm = torch.randn(1, 1, 5, 3, dtype=dtype, requires_grad=True).mT
    for state in (
        RequestState(torch.ones(1, 1, 1).half().expand(1, 3, 3), ssm, 2**30, origin={"é": '"'}),
        RequestState(torch.zeros(0, 0, 0), torch.zeros(0, 0, 0, 0, dtype=dtype), 0),
    ):
        state.save(str(path))
        assert_same_state(RequestState.load(path), state)
        assert torch.equal(safetensors.torch.load(path.read_bytes())["conv"], state.conv)


def test_another_dtype_is_converted_by_value(path):
    narrow = config(dtype=torch.bfloat16, state_dtype=torch.bfloat16)
    state, target = started_state(narrow), new_cache(config())
    state.save(path)
    target.write("a", RequestState.load(path))
    assert torch.equal(target.read("a").ssm, state.ssm.float())
    assert torch.equal(target.read("a").conv, state.conv.float())


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        (config(KimiDelta(2, 16, 16)), "mixer is GatedDelta, not KimiDelta"),
        (config(Mamba2(2, 16, 16, 2)), "mixer is GatedDelta, not Mamba2"),
        (config(replace(GDN, double_beta=True)), "double_beta is false, not true"),
        (config(layers=[2, 0]), r"layers is \[0, 2\], not \[2, 0\]"),
        (config(GatedDelta(1, 4, 16, 16)), r"shape \[2, 2, 16, 16\].*\[2, 4, 16, 16\]"),
    ],
)
def test_a_state_of_another_model_is_refused_by_name(other, difference, path):
    started_state(config()).save(path)
    state, target = RequestState.load(path), new_cache(other)
    with pytest.raises(StepError, match=difference):
        target.write("a", state)
    assert target.length("a") == 0
    if "shape" not in difference:
        target.write("a", RequestState(state.conv, state.ssm, state.num_tokens))
        assert target.length("a") == len(STARTED)


def test_foreign_newer_and_boastful_files_are_refused(refused, path):
    path.write_bytes(signed(good_header()))
    assert RequestState.load(path).num_tokens == 3
    refused(signed(good_header(version="3")), "version 3.*upgrade")
    refused(safetensors.torch.save({"ssm": torch.zeros(2)}), "not a state file")
    refused(b"PK\3\4" + bytes(100), "not a state file")
    refused((90_000).to_bytes(8, "little") + b"[" * 90_000, "not a state file")
    for shape, size in (([1, 1, 2**14, 2**14], 2**30), ([1, 0, 2**62, 2**62], 0)):
        header = good_header()
        ssm = {"dtype": "F32", "shape": shape, "data_offsets": [288, 288 + size]}
        conv = header["conv"] | {"data_offsets": [0, 288]}
        entries = {"__metadata__": header["__metadata__"], "conv": conv, "ssm": ssm}
        refused(signed(entries, bytes(288)), "cannot load")
    with path.open("wb") as file:
        file.truncate(2**38)  # It is all a hole, and takes no room on the disk.
    with pytest.raises(StateFileError, match="at most 128 GiB"):
        RequestState.load(path)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("0-9[]F32", max_size=4),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text("ab", max_size=1), inner),
    max_leaves=5,
)
PLACES = [(name, key) for name, entry in good_header().items() for key in (None, *entry)]


@settings(
    derandomize=True,
    deadline=None,
    max_examples=300,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(st.sampled_from(PLACES), JSON | JSON.map(json.dumps), st.booleans())
def test_a_wrong_header_with_a_right_checksum_raises_only_our_error(path, place, value, remove):
    header = good_header()
    owner, key = (header, place[0]) if place[1] is None else (header[place[0]], place[1])
    owner[key] = value
    if remove:
        del owner[key]
    path.write_bytes(signed(header))
    try:
        state = RequestState.load(path)
    except StateFileError:
        return
    assert_same_state(
        replace(state, origin=None), replace(RequestState.load(VERSION_1), origin=None)
    )


def test_paths_that_are_not_files(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    state = RequestState.load(VERSION_1)
    for bad in (tmp_path, tmp_path / "pipe", tmp_path / "no" / "folder", "\0", 1, None):
        for call in (RequestState.load, state.save):
            with pytest.raises(StateFileError):
                call(bad)
    assert os.listdir(tmp_path) == ["pipe"]


@pytest.mark.parametrize(
    "change",
    [
        {"conv": None},
        {"ssm": torch.zeros(2, 1, 16, 16)},
        {"ssm": torch.zeros(1, 1, 16, 16).int()},
        {"values": None},
        {"num_tokens": 4},
        {"num_tokens": 3.0},
        {"origin": {"layers": [0]}},
        {"origin": {"note": "x" * 2**20}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_state_that_could_not_be_loaded_is_not_saved(change, path):
    with pytest.raises(StateFileError, match="cannot save"):
        replace(RequestState.load(VERSION_1), **change).save(path)
    assert not os.listdir(path.parent)


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file(error, path, monkeypatch):
    def fail(descriptor):
        raise error

    path.write_bytes(GOOD)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(StateFileError if isinstance(error, OSError) else KeyboardInterrupt):
        new_cache(config()).read("a").save(path)
    assert path.read_bytes() == GOOD
    assert os.listdir(path.parent) == [path.name]


def test_saving_keeps_a_link_and_the_permissions(path, tmp_path):
    path.touch(0o600)
    (tmp_path / "link").symlink_to(path)
    RequestState.load(VERSION_1).save(tmp_path / "link")
    assert (RequestState.load(path).num_tokens, path.stat().st_mode & 0o777) == (3, 0o600)
