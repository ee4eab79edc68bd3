"""What the two front ends' plain versions share: how a batch becomes one product, and when to pad the groups.

Padding every group to one capacity makes a single batched product, which reads the matrices in place.
"""

import math

from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.ragged_dot.definition import Operands, group_edges, is_outer, with_edges
from jax_kernels.runtime.shapes import Shape, Tensor, is_one

# A product with this many rows takes about as long as reading its matrix, on a GPU with tensor cores.
ROWS_PER_MATRIX_READ = 256


def capacity(rows: int, groups: int) -> int:
    """The rows that each group is padded to, which few groups exceed unless some are favoured.

    It is the mean and a margin, which is a quarter of that or four standard deviations of an even draw.
    """
    mean = rows / groups
    margin = max(mean / 4, 4 * math.sqrt(mean))
    return min(rows, 8 * math.ceil((mean + margin) / 8))


def flat_rows(xp: Backend, x: Tensor, batch: Shape) -> Tensor:
    """The rows of all members of a batch, end to end."""
    return xp.broadcast(x, (*batch, *x.shape[-2:])).reshape(math.prod(batch) * x.shape[-2], x.shape[-1])


def flat_edges(xp: Backend, x: Operands, batch: Shape) -> Tensor:
    """The edges of the groups of each member of a batch, among the flat rows."""
    m = x.lhs.shape[-2]
    edges = flat_rows(xp, group_edges(xp, x.sizes, x.start, m)[..., None, :], batch)
    return edges + xp.arange(edges.shape[0])[:, None] * m


def shares_matrices(x: Operands, batch: Shape) -> bool:
    """Whether a batch has several members, which all have the same matrices."""
    return not is_outer(x) and all(map(is_one, x.rhs.shape[:-3])) and not all(map(is_one, batch))


def regrouped(xp: Backend, x: Operands, batch: Shape) -> tuple[Tensor, Tensor]:
    """Makes one call of a batch that shares its matrices. It gives the order for the flat rows, and the group sizes."""
    edges = flat_edges(xp, x, batch)
    # A row that is past a member's last edge, or before its first, is in one more group.
    passed = xp.count_up_to(edges.reshape(-1), xp.arange(edges.shape[0] * x.lhs.shape[-2]))
    return xp.argsort((passed - 1) % edges.shape[1]), xp.counts(with_edges(x, edges).sizes.sum(0))
