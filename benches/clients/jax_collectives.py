"""JAX's collectives under shard_map, as two processes that each see GPU 0."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import jax
import numpy as np
import parts
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from parts import ADDRESS, COUNTS, PORT, RANK, RANKS, Array, expect, inputs, require

AXIS = "ranks"
BY_RANK = PartitionSpec(AXIS)


@contextmanager
def session() -> Iterator[Mesh]:
    address = f"{ADDRESS}:{PORT}"
    jax.distributed.initialize(address, RANKS, RANK, local_device_ids=[0], coordinator_bind_address=address)
    mesh = Mesh(np.array(jax.devices()), (AXIS,))
    # XLA makes its communicator at the first collective.
    apply(mesh, lambda block: lax.psum(block, AXIS), inputs(1), "all-reduce")
    yield mesh
    jax.distributed.shutdown()


def apply(mesh: Mesh, collective: Callable[[jax.Array], jax.Array], data: Array, instruction: str) -> Array:
    """This rank's result, if each rank applies `collective` to its row of `data`."""
    given = jax.make_array_from_callback(data.shape, NamedSharding(mesh, BY_RANK), lambda index: data[index])
    mapped = jax.shard_map(lambda rows: collective(rows[0])[None], mesh=mesh, in_specs=BY_RANK, out_specs=BY_RANK)
    compiled = jax.jit(mapped).lower(given).compile()
    require(instruction in compiled.as_text(), f"XLA compiled no {instruction}")
    return np.asarray(compiled(given).addressable_data(0))[0]  # type: ignore[no-any-return]


def psum(mesh: Mesh) -> None:
    for count in COUNTS:
        data = inputs(count)
        expect("psum", apply(mesh, lambda block: lax.psum(block, AXIS), data, "all-reduce"), data.sum(0))


def all_gather(mesh: Mesh) -> None:
    data = inputs(COUNTS[1])
    expect("all_gather", apply(mesh, lambda block: lax.all_gather(block, AXIS), data, "all-gather"), data)


def psum_scatter(mesh: Mesh) -> None:
    data = inputs(RANKS, COUNTS[1])
    got = apply(mesh, lambda block: lax.psum_scatter(block, AXIS), data, "reduce-scatter")
    expect("psum_scatter", got, data.sum(0)[RANK])


def all_to_all(mesh: Mesh) -> None:
    data = inputs(RANKS, COUNTS[1])
    expect(
        "all_to_all", apply(mesh, lambda block: lax.all_to_all(block, AXIS, 0, 0), data, "all-to-all"), data[:, RANK]
    )


def ppermute(mesh: Mesh) -> None:
    data = inputs(COUNTS[1])
    got = apply(mesh, lambda block: lax.ppermute(block, AXIS, [(0, 1), (1, 0)]), data, "collective-permute")
    expect("ppermute", got, data[1 - RANK])


if __name__ == "__main__":
    parts.run(session(), [psum, all_gather, psum_scatter, all_to_all, ppermute])
