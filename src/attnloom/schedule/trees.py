"""Who is whose ancestor, from an array of parents: in any array library, and with no wait for a device."""

from __future__ import annotations

from attnloom.arrays import AnyArray, library_of

# Up to this, squaring a matrix is the quicker way, since it takes a fifth of the operations. Its work is cubic.
SMALL_TREE = 256


def ancestry(parents: AnyArray) -> AnyArray:
    """`[..., node, other]`: whether the other is the node itself or above it. Each squaring doubles the reach."""
    library, count = library_of(parents), parents.shape[-1]
    nodes = library.arange(0, count, parents)
    reach = (parents[..., None] == nodes) | (nodes[:, None] == nodes)
    for _ in range(max(count - 2, 0).bit_length()):
        steps = library.cast(reach, "float32")
        reach = steps @ steps > 0
    return reach


def subtrees(parents: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Where each node comes in a depth-first walk, and where its subtree ends. Each round doubles the reach."""
    library, count = library_of(parents), parents.shape[-1]
    xp, flat = library.xp, library.cast(parents, "int32").reshape(-1)
    total = flat.shape[0]
    nodes = library.cast(library.arange(0, total, parents), "int32")
    own = nodes % max(count, 1)
    has_parent = (flat >= 0) & (flat < count) & (flat != own)
    # One more node lies above all the roots, and above itself.
    parent = xp.concatenate([xp.where(has_parent, nodes - own + flat, total), xp.full_like(nodes[:1], total)])
    ancestors, size = [parent], parent * 0 + 1
    for _ in range(max(count - 1, 0).bit_length()):
        size = size + library.add_at(size * 0, (ancestors[-1],), size)
        ancestors.append(library.take(ancestors[-1], (ancestors[-1],)))
    size = xp.concatenate([size[:-1], xp.zeros_like(nodes[:1])])

    def sums_before(values: AnyArray) -> AnyArray:
        return library.cast(xp.cumsum(values, 0), "int32") - values

    # A node comes after its parent and its earlier siblings' subtrees.
    by_parent = xp.argsort(parent)
    earlier = library.add_at(size * 0, (by_parent,), sums_before(library.take(size, (by_parent,))))
    first = xp.where(size > 0, earlier - library.take(sums_before(size - 1), (parent,)) + 1, 0)
    for above in ancestors[:-1]:
        first = first + library.take(first, (above,))
    return first[:-1].reshape(parents.shape), (first + size)[:-1].reshape(parents.shape)
