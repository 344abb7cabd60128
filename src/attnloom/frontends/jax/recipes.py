"""What a custom call holds beside its constants, from which any process can build its kernels.

Lowering builds them. But under plain `jit` a shard's call is lowered while XLA compiles, which a program that comes
from JAX's persistent cache skips. The text is read only by the release that wrote it.
"""

from __future__ import annotations

import json
from typing import Any

from attnloom.arrays import NUMPY, dtype_name
from attnloom.backends import prepared
from attnloom.backends.prepared import Sizes, Structure
from attnloom.backends.protocol import Launch
from attnloom.call.arguments import Call, Setting
from attnloom.call.problem import Device
from attnloom.call.stored import Stored
from attnloom.version import __version__

_TASKS = {task.__name__: task for task in (prepared.forward, prepared.backward, prepared.tangent, prepared.statistics)}


def write(structure: Structure, sizes: Sizes, scalars: tuple[Any, ...]) -> bytes:
    stored = Stored.of(Call(structure.variant, scalars, structure.options))
    fields = structure._replace(
        variant=stored.text,  # type: ignore[arg-type]
        options=stored.integers,  # type: ignore[arg-type]
        forms=tuple((dtype_name(dtype), *rest) for dtype, *rest in structure.forms),  # type: ignore[misc]
        scalar_types=(),
        task=(structure.task[0].__name__, *structure.task[1:]),
    )
    text = json.dumps([__version__, fields, sizes]).encode()
    return text + b" " * (-len(text) % 8)  # whole words


def build(text: bytes, constants: bytes) -> Launch | None:
    """None if the launch would not be the one that has these constants."""
    release, fields, sizes = _tuples(json.loads(text))
    if release != __version__:
        return None
    structure = Structure(*fields)
    variant, scalars, options = Stored(fields[1], fields[0]).unchecked(structure.capture_count)
    structure = structure._replace(
        variant=variant,
        options=options,
        setting=Setting(Device(*structure.setting[0]), *structure.setting[1:]),
        scalar_types=tuple(map(type, scalars)),
        task=(_TASKS[structure.task[0]], *structure.task[1:]),
    )
    bound = prepared.prepare(structure, NUMPY.dtype).bind(sizes, scalars)
    return None if isinstance(bound, str) or bound[1] != constants else bound[0]


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
