"""Following the lines that a call runs in the managers, the pools and the kernels."""

import sys
from functools import cache

import torch

WATCHED = tuple(f"hybridstate/{folder}/" for folder in ("managers", "pools", "kernels"))


@cache
def is_watched(filename):
    return any(folder in filename for folder in WATCHED)


def traced(call, stop_at=None):
    """Run `call`, and raise KeyboardInterrupt at its line number `stop_at`. Returns its lines."""
    lines = []

    def trace(frame, event, _):
        if event == "line":
            if len(lines) == stop_at:
                raise KeyboardInterrupt
            lines.append((frame.f_code.co_filename, frame.f_lineno))
        return trace if is_watched(frame.f_code.co_filename) else None

    earlier = sys.gettrace()
    # An interrupt inside torch's own context manager can leave gradients off.
    with torch.enable_grad():
        sys.settrace(trace)
        try:
            call()
        finally:
            sys.settrace(earlier)
    return lines
