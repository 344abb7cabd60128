"""How a kernel that is launched with `launch_pdl` starts up while the one before it runs.

Most wait for their predecessor first. One that needs nothing of it may run beside it instead, provided that the
predecessor is ours: by then, all that came before that one has finished.
"""

import triton.language as tl

from attnloom.backends.gpu.operations import jit


@jit
def _instruction(CODE: tl.constexpr, OVERLAPS: tl.constexpr):
    if OVERLAPS:
        tl.inline_asm_elementwise(CODE, "=r", [], tl.int32, False, 1)


@jit
def await_predecessor(OVERLAPS: tl.constexpr):
    """The first thing in a kernel. In one that runs beside, some program must call it later, lest it finish first."""
    _instruction("griddepcontrol.wait; griddepcontrol.launch_dependents;", OVERLAPS)


@jit
def run_beside(OVERLAPS: tl.constexpr):
    _instruction("griddepcontrol.launch_dependents;", OVERLAPS)
