"""Watches for kernels that Triton has to compile after a warm-up."""

import gc
import inspect

import torch


def compiled_after(warm_up, monkeypatch):
    """Call `warm_up`, and return a list that gains each kernel compiled from then on.

    The interpreter compiles nothing. There the list gains each launch that a GPU would compile,
    which is one whose form differs from every earlier launch's.
    """
    watch = _watch_compiler if torch.cuda.is_available() else _watch_interpreter
    compiled = watch(monkeypatch)
    warm_up()
    assert compiled, "the warm-up compiled nothing, so no later compilation would be seen either"
    compiled.clear()
    return compiled


def _watch_compiler(monkeypatch):
    from triton.runtime.jit import JITFunction

    for kernel in gc.get_objects():  # Forget what earlier tests compiled.
        if type(kernel) is JITFunction:
            kernel.device_caches.clear()
    do_compile, compiled = JITFunction._do_compile, []  # noqa: SLF001

    def watched(kernel, form, *arguments):
        compiled.append((kernel.fn.__qualname__, form))
        return do_compile(kernel, form, *arguments)

    # Triton's own hooks write each constexpr as JSON, and fail on a `Shape`.
    monkeypatch.setattr(JITFunction, "_do_compile", watched)
    return compiled


def _watch_interpreter(monkeypatch):
    import triton.language as tl
    from triton.runtime.interpreter import InterpretedFunction

    run, seen, compiled = InterpretedFunction.run, set(), []

    def watched(kernel, *arguments, grid, warmup, **options):
        parameters = inspect.signature(kernel.fn).parameters
        form = [kernel.fn.__qualname__]
        for name, value in sorted(
            (dict(zip(parameters, arguments, strict=False)) | options).items()
        ):
            if name not in parameters or parameters[name].annotation is tl.constexpr:
                form.append((name, value))
            elif name not in (kernel.kwargs.get("do_not_specialize") or ()):
                form.append((name, _specialisation(value)))
        if repr(form) not in seen:
            seen.add(repr(form))
            compiled.append(form)
        return run(kernel, *arguments, grid=grid, warmup=warmup, **options)

    monkeypatch.setattr(InterpretedFunction, "run", watched)
    return compiled


def _specialisation(value):
    """What Triton compiles into a kernel about an argument that is not a constexpr."""
    if isinstance(value, tuple):
        return [_specialisation(part) for part in value]
    if isinstance(value, torch.Tensor):
        return value.dtype, value.data_ptr() % 16 == 0
    if type(value) is int:
        return value == 1, value % 16 == 0, -(2**31) <= value < 2**31
    return type(value)
