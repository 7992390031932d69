"""What one rank of a Python client needs to check itself: inputs, comparisons, and a report for each named part."""

import faulthandler
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

State = TypeVar("State")
Array = NDArray[np.float32]

RANK, RANKS = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
ADDRESS, PORT = os.environ.get("MASTER_ADDR", ""), int(os.environ.get("MASTER_PORT", "0"))
# Elements for each peer: odd, and on either side of the step from small-message algorithms to large.
COUNTS = (7, 300_001)
# The set-up may wait for oxccl to compile its kernels.
SET_UP_S, PART_S = 70, 40

# A wrong result does not raise, so that the ranks stay in step for the parts that follow.
wrong: list[str] = []
notes: list[str] = []


def inputs(*shape: int, ranks: int = RANKS, seed: int = 0) -> Array:
    """Every rank's input, by rank. Small whole numbers, so that sums are exact even in bf16."""
    return np.random.default_rng(seed).integers(1, 50, (ranks, *shape)).astype(np.float32)


def expect(what: str, got: NDArray[Any], want: NDArray[Any], tolerance: float = 0) -> None:
    if got.shape != want.shape:
        wrong.append(f"{what} has shape {got.shape}, not {want.shape}")
    # Written so that a NaN is wrong.
    elif (bad := np.flatnonzero(~(abs(got - want) <= tolerance))).size:
        first = f"element {bad[0]} is {got.flat[bad[0]]}, not {want.flat[bad[0]]}"
        wrong.append(f"{what} has {bad.size} of {got.size} wrong; {first}")


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        wrong.append(otherwise)


def require_oxccl() -> None:
    """Loading oxccl proves nothing, as NVIDIA's library may be there too. This memory exists only in a communicator."""
    # A non-blocking set-up may still be under way.
    deadline = time.monotonic() + 10
    while not (found := "/memfd:oxccl" in Path("/proc/self/maps").read_text()) and time.monotonic() < deadline:
        time.sleep(0.01)
    require(found, "oxccl has no communicator in this process")


def run(session: AbstractContextManager[State], parts: Sequence[Callable[[State], None]]) -> None:
    """Runs the parts that the command line names, or all, inside the session, which makes the communicators."""
    by_name = {part.__name__: part for part in parts}
    names = sys.argv[1:] or list(by_name)
    if not set(names) <= set(by_name):
        sys.exit(f"the parts are: {', '.join(by_name)}")
    faulthandler.enable()
    say(f"parts: set_up {' '.join(names)} tear_down")
    stack, failed = ExitStack(), list[str]()
    with reported("set_up", SET_UP_S, failed):
        state = stack.enter_context(session)
        require_oxccl()
    for name in names:
        with reported(name, PART_S, failed):
            by_name[name](state)
    with reported("tear_down", PART_S, failed):
        stack.close()
    sys.exit(bool(failed))


@contextmanager
def reported(name: str, timeout_s: float, failed: list[str]) -> Iterator[None]:
    # This watchdog needs no interpreter lock, and shows where each thread is.
    faulthandler.dump_traceback_later(timeout_s, exit=True)
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        say(f"rank {RANK} {name} raised: {type(error).__name__}: {' '.join(str(error).split())}")
        # An orderly exit could wait for peers that are still inside the part.
        os._exit(1)
    if wrong:
        failed.append(name)
    detail = "; ".join(wrong or notes)
    say(f"rank {RANK} {name} {'FAILED' if wrong else 'passed'}{detail and ': '}{detail}")
    wrong.clear()
    notes.clear()


def say(line: str) -> None:
    """In one write, since the ranks share their output."""
    os.write(sys.stdout.fileno(), f"\n{line}\n".encode())
