"""The tensors of a memory plan, and the back end that works on them."""

import copy
import importlib.util
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from hybridstate.config import CacheConfig
from hybridstate.errors import CapacityError, ConfigError, StepError
from hybridstate.kernels import hardware
from hybridstate.kernels.traced import handle_of
from hybridstate.memory import BufferSpec, MemoryPlan
from hybridstate.mixers import Mixer


@dataclass
class Notes:
    """What a cache's buffers share with those that are made from them by `replacing`."""

    #: Whether `forward` must leave all of q, k and v in the workspace, for the oracle.
    shows_convolved: bool = False
    #: The stream and the layer of the last launch, if that was a verify in a graph's capture.
    captured_verify: tuple[torch.cuda.Stream, int] | None = None


class Buffers:
    """Every buffer of `config.memory()` on one device; `buffers[name]` is its tensor.

    `make_buffer(spec)` supplies the tensors, whose contents may be anything. `backend` is "triton"
    (the default on a GPU) or "torch".
    """

    def __init__(
        self,
        config: CacheConfig,
        device: torch.device | str | int,
        *,
        backend: str | None = None,
        make_buffer: Callable[[BufferSpec], torch.Tensor] | None = None,
    ) -> None:
        if not isinstance(config, CacheConfig):
            raise ConfigError(f"config must be a CacheConfig, not {config!r}")
        self.config = config
        self.device = resolve_device(device)
        self.backend = _choose_backend(backend, self.device)
        self.trace_handle = handle_of(self)
        self._layers = {layer: index for index, layer in enumerate(config.layers)}
        #: What the back end worked out once about these tensors.
        self.prepared: Any = None
        #: The compiled kernels of its recent launches.
        self.launched: dict[tuple, Any] = {}
        self.notes = Notes()
        self._tensors: dict[str, torch.Tensor] = {}
        plan = self._plan()
        # Tensors made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            for spec in plan.buffers:
                try:
                    tensor = make_buffer(spec) if make_buffer else empty_buffer(spec, self.device)
                except torch.OutOfMemoryError as error:
                    self._tensors.clear()
                    raise CapacityError(
                        f"{self.device} has no room for this cache's {plan.total_bytes:,} bytes; "
                        "size it with config.fit(budget_bytes)"
                    ) from error
                self._tensors[spec.name] = _checked(spec, tensor, self.device)
        self._clear()

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._tensors[name]

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def _plan(self) -> MemoryPlan:
        return self.config.memory()

    def _clear(self) -> None:
        """Start the cursors and tables. Every other buffer is written before it is read."""
        for name in ("committed", "owed", "faults", "step_rows", "frame_rows"):
            self[name].zero_()
        self["checkpoint_slots"].fill_(-1)

    def replacing(self, tensors: dict[str, torch.Tensor]) -> "Buffers":
        """Buffers that have these tensors, and share all the others."""
        buffers = copy.copy(self)
        vars(buffers).update(_tensors=self._tensors | tensors, prepared=None, launched={})
        return buffers

    @property
    def mixer(self) -> Mixer:
        assert self.config.mixer is not None  # there is a layer, so there is a mixer
        return self.config.mixer

    def index_of(self, layer: int) -> int:
        """Where the model's layer number `layer` lies in the buffers."""
        try:
            return self._layers[layer]
        except (KeyError, TypeError):
            raise StepError(
                f"layer {layer!r} is not a recurrent layer of this cache; "
                f"config.layers is {list(self.config.layers)}"
            ) from None


def empty_buffer(spec: BufferSpec, device: torch.device) -> torch.Tensor:
    try:
        return torch.empty(spec.shape, dtype=spec.dtype, device=device)
    except RuntimeError as error:
        if "allocate" in str(error):  # the CPU's allocator has no exception of its own
            raise torch.OutOfMemoryError(str(error)) from error
        raise


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    """The CPU or a numbered GPU. None is a GPU if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ConfigError(f"device must be 'cpu' or a CUDA device, not {device!r}") from error
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ConfigError(f"device must be 'cpu' or a CUDA device, not '{device}'")
    if (device.index or 0) >= torch.cuda.device_count():
        raise ConfigError(f"torch cannot see a GPU '{device}'; pass device='cpu' to run without")
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


def _choose_backend(backend: str | None, device: torch.device) -> str:
    if backend not in (None, "triton", "torch"):
        raise ConfigError(f"backend must be 'triton', 'torch' or None, not {backend!r}")
    if backend == "torch" or (backend is None and device.type == "cpu"):
        return "torch"
    if obstacle := _obstacle_to_triton(device):
        if backend == "triton":
            raise ConfigError(f"backend='triton' cannot run: {obstacle}, or pass backend='torch'")
        warnings.warn(
            f"hybridstate runs its much slower torch code on {device}: {obstacle}, or pass "
            "backend='torch' to choose this",
            RuntimeWarning,
            stacklevel=4,
        )
        return "torch"
    if (device.type == "cpu") != (os.environ.get("TRITON_INTERPRET") == "1"):
        raise ConfigError(
            "Triton runs compiled on a GPU, or on the CPU when TRITON_INTERPRET=1 is set before it "
            "is imported; change the device or that variable, or pass backend='torch'"
        )
    return "triton"


def _obstacle_to_triton(device: torch.device) -> str | None:
    """Why the Triton kernels cannot run there, with the cure."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed; install a build of torch for this GPU, which brings it"
    if hardware.describe(device).is_too_old:
        return "this GPU has no bfloat16 tensor cores; use one of sm_80 (Ampere) or later"
    return None


def _checked(spec: BufferSpec, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    wanted = (spec.shape, spec.dtype, device)
    is_tensor = isinstance(tensor, torch.Tensor)
    found = (tuple(tensor.shape), tensor.dtype, tensor.device) if is_tensor else tensor
    if found != wanted:
        raise ConfigError(f"make_buffer must return {wanted} for '{spec.name}', not {found}")
    if not (tensor[0, 0] if spec.layered else tensor).is_contiguous() or overlaps_itself(tensor):
        freedom = "but for its layer and slot strides" if spec.layered else "throughout"
        raise ConfigError(
            f"make_buffer gave '{spec.name}' the strides {tensor.stride()}; it must be contiguous "
            f"{freedom}, and no two elements may share memory"
        )
    return tensor


def overlaps_itself(tensor: torch.Tensor) -> bool:
    """Whether the dimensions fail to nest, so that two elements may share memory."""
    if tensor.is_contiguous():
        return False
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False
