"""What the engines' plugins share: their switch, their models, and how they stop a start.

An engine imports this module whether or not the plugin is on, so it loads nothing heavy.
"""

import importlib
import os
import traceback
from collections.abc import Iterable
from importlib import metadata
from typing import Any

from hybridstate.errors import ConfigError

SWITCH = "HYBRIDSTATE"
ON, OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")
#: With this variable, the engine's own pool holds integers in the place of its floats.
STATE_DTYPE = "HYBRIDSTATE_STATE_DTYPE"
INTEGERS = ("int16", "int8")
#: With 1, prompts run in our kernels, and with 0 in the engine's. Without it, in the faster.
PROMPTS = "HYBRIDSTATE_PROMPTS"

# Other models share the engines' layers with these, but keep more state or bypass the layers.
GATED_DELTA = (
    "Qwen3_5ForCausalLM",
    "Qwen3_5MoeForCausalLM",
    "Qwen3_5ForConditionalGeneration",
    "Qwen3_5MoeForConditionalGeneration",
    "Qwen3NextForCausalLM",
)
MAMBA2 = ("NemotronHForCausalLM", "GraniteMoeHybridForCausalLM", "FalconH1ForCausalLM")
KDA = ("KimiLinearForCausalLM",)

# Why a plugin cannot run with one of an engine's flags.
READS_SLOTS = "reads state slots without telling hybridstate, whose rings hold the last tokens"
BYPASSES = "runs the recurrent layers without hybridstate"
INTERLEAVES = "may run another batch between a verify and its commit"
SAME_BITS = "promises the same bits however a request is cut into steps; a ring does not"
NEEDS_FLOATS = f"needs states of floats, and {STATE_DTYPE} asks for integers"
UNTESTED = "has not been tested with hybridstate"

#: A flag, whether it is set, and why the plugin cannot run with it.
Conflict = tuple[str, bool, str]


class Refusal(SystemExit):
    """Stops the engine's start. Engines log a plugin's `Exception` and go on without it."""

    def __init__(self, cause: str, cure: str) -> None:
        super().__init__(str(refusal(cause, cure)))


def refusal(cause: str, cure: str) -> ConfigError:
    """The error with which an engine fails to start, once the plugin is loaded."""
    return ConfigError(
        f"hybridstate cannot run: {cause}; {cure}, or unset {SWITCH} to start without it"
    )


def is_on(variable: str) -> bool:
    value = os.environ.get(variable, "")
    if value.strip().lower() not in ON + OFF:
        raise Refusal(f"{variable} is {value!r}", "set it to 1 or 0")
    return value.strip().lower() in ON


def integer_states() -> str | None:
    """The name of the integer dtype that was asked for, if one was."""
    value = os.environ.get(STATE_DTYPE, "")
    name = value.strip().lower().removeprefix("torch.")
    if name not in (*INTEGERS, "", "auto"):
        raise Refusal(
            f"{STATE_DTYPE} is {value!r}",
            f"set it to {' or '.join(INTEGERS)}, or leave it out and choose a float dtype with the "
            "engine's own flag",
        )
    return name if name in INTEGERS else None


def prompts_choice() -> bool | None:
    """Whether prompts must run in our kernels, or None if that is left to the plugin."""
    is_chosen = os.environ.get(PROMPTS, "").strip().lower() not in ("", "auto")
    choice = is_on(PROMPTS) if is_chosen else None
    if not integer_states():
        return choice
    if choice is False:
        raise Refusal(f"{PROMPTS}=0 {NEEDS_FLOATS}", "leave one of the two out")
    return True


def hook_into(engine: str, release: str) -> None:
    """If the switch is on, install the engine's hooks, or else stop its start."""
    if not is_on(SWITCH):
        return
    prompts_choice()  # A bad value stops the start here, before anything is loaded.
    package = engine.lower()
    try:
        require_release(package, release)
        importlib.import_module(f"{__package__}.{package}.hooks").install()
    except Exception as error:
        traceback.print_exc()
        raise Refusal(
            f"hooking into {engine} failed with {error!r}",
            f"reinstall hybridstate and an unmodified {package}=={release}",
        ) from error


def require_release(package: str, release: str) -> None:
    """A plugin relies on an engine's internals, so it runs only in the release that was tested."""
    found = metadata.version(package)
    # A local build, such as 1.0.1+cu130, has the same source.
    if found.partition("+")[0] != release:
        raise Refusal(
            f"it supports {package} {release}, and this is {found}",
            f"pip install {package}=={release}",
        )


def architecture(model_config: Any) -> str:
    return (model_config.hf_config.architectures or ["a model without an architecture"])[0]


def require_model(model_config: Any) -> None:
    supported = GATED_DELTA + MAMBA2 + KDA
    if architecture(model_config) not in supported:
        raise refusal(
            f"it does not support {architecture(model_config)}",
            f"serve one of {', '.join(supported)}",
        )


def require_no_conflict(conflicts: Iterable[Conflict]) -> None:
    if problems := [f"{flag} {why}" for flag, is_set, why in conflicts if is_set]:
        raise refusal("; ".join(problems), "leave that out")
