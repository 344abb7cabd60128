"""What we rely on of XLA's C interface for custom calls (`xla/ffi/api/c_api.h`), in 64-bit words."""

from __future__ import annotations

import functools
import hashlib
import re
import struct
from pathlib import Path

import jax

KNOWN_VERSIONS = ((0, 3), (0, 4), (0, 5), (0, 6))  # of JAX 0.10 to 0.12
DECLARED_MINOR = 1  # the oldest version that has all we use; XLA accepts a range

# XLA_FFI_CallFrame. Arguments, results and attributes each have a count, and a list of pointers.
EXTENSION, API, CONTEXT = 1, 2, 3
ARGUMENTS, RESULTS, ATTRIBUTES = (7, 9), (12, 14), (17, 20)
BUFFER_DATA = 3
ARRAY_COUNT, ARRAY_DATA = 1, 2
DIGEST, CONSTANT_COUNT, CONSTANTS = range(3)  # our one attribute; the recipe follows the constants

# When a handler is registered, XLA calls it with an extension that asks for its version. The kind has 32 bits.
EXTENSION_KIND, EXTENSION_METADATA, ASKS_FOR_METADATA = 1, 3, 1
METADATA_VERSION = 3  # major, minor and traits, of 32 bits each

# XLA_FFI_Api is a table of functions. Each takes a struct: its own size in bytes, an extension, and two more fields.
CREATE_ERROR, GET_STREAM, GET_DEVICE = 6, 10, 23
REQUEST_BYTES, INTERNAL_ERROR = 32, 13

OTHER_RELEASE = (
    "this program was compiled with another release of attnloom, or for another machine, and its kernel cannot be "
    "built here. Lower the function again, or clear JAX's compilation cache."
)


@functools.cache
def version() -> tuple[int, int] | None:
    """From the header that jaxlib ships, since reading a call frame to learn its own layout could crash."""
    try:
        header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    except OSError:
        return None
    found = re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)
    return (int(found[0]), int(found[1])) if len(found) == 2 and struct.calcsize("P") == 8 else None


def digest(text: str) -> int:
    """A word that names a piece of code in any process."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little", signed=True)
