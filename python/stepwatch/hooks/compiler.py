"""Keeps stepwatch's Python out of compiled graphs, without breaking them.

Where torch.compile traces through one of our functions, `is_compiling` turns it into nothing.
Where it meets one as a frame of its own, the function runs as it is, and so still records.
"""

from typing import Any

import torch

from stepwatch import marks


def keep_eager(*functions: Any, callees_too: bool = True) -> None:
    # torch._dynamo has this too, and takes seconds to import.
    frames = torch._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(skip, skip if callees_too else default)
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, strategy)


def install() -> None:
    marks.state.is_compiling = torch.compiler.is_dynamo_compiling
    for context in (type(marks.step()), marks.Phase):
        keep_eager(context.__enter__, context.__exit__)
    keep_eager(marks.phase, marks.set_step, marks.record_loss, marks.set_workload)
    keep_eager(marks.step(install), callees_too=False)  # all wrapped steps share this code
