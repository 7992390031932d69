"""Runs unmodified NCCL clients on oxccl, with all their ranks on GPU 0, and fails unless every result is right.

NCCL_TESTS names a folder of nccl-tests' binaries: NAME_perf, and NAME_perf_mpi for ranks that are processes. PyTorch,
CuPy, JAX and vLLM are taken from this Python. A client that is missing is reported as skipped.
"""

import argparse
import ctypes
import os
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import nccl_tests
import python_clients
from launch import HERE, Lane, Launcher, Verdict

LANES = [*python_clients.LANES, *nccl_tests.LANES]
BUILD = HERE.parents[1] / "target/benches"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("run", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = ", ".join(lane.name for lane in LANES)
    parser.add_argument("library", type=Path, help="oxccl's libnccl.so")
    parser.add_argument("lanes", nargs="*", default=[], help=f"the starts of names among: {names} (default: all)")
    parser.add_argument("--budget", type=float, default=400, help="seconds after which nothing runs (default: 400)")
    parser.add_argument("--log", type=Path, default=BUILD / "clients.log", help="default: target/benches/clients.log")
    args = parser.parse_intermixed_args()
    try:
        ctypes.CDLL(str(args.library.resolve()))["oxcclBarrier"]
    except (OSError, AttributeError) as error:
        parser.error(f"{args.library} is not oxccl's library: {error}")
    for start in args.lanes:
        if not any(lane.name.startswith(start) for lane in LANES):
            parser.error(f"no lane's name starts with {start}")
    return args


def run_lane(lane: Lane, launcher: Launcher) -> list[Verdict]:
    start, verdicts = time.monotonic(), list[Verdict]()
    try:
        verdicts += lane.verdicts(launcher)
    except OSError as error:
        verdicts.append(Verdict("launch", "FAILED", str(error)))
    passed = [f"{it.part} ({it.detail})" if it.detail else it.part for it in verdicts if it.outcome == "passed"]
    lines = [f"{lane.name}, {time.monotonic() - start:.0f} s: passed {', '.join(passed) or 'nothing'}"]
    others: dict[tuple[str, str], list[str]] = {}
    for it in verdicts:
        if it.outcome != "passed":
            others.setdefault((it.outcome, it.detail[:300]), []).append(it.part)
    lines += [f"    {outcome} {', '.join(parts)}: {detail}" for (outcome, detail), parts in others.items()]
    print("\n".join(lines) + "\n", end="", flush=True)
    return verdicts


def main() -> None:
    args = parse_arguments()
    lanes = [lane for lane in LANES if not args.lanes or lane.name.startswith(tuple(args.lanes))]
    os.environ.update(PYTHONUNBUFFERED="1", OMP_NUM_THREADS="1")
    # With these, the log says which library served, why a call failed, and who was missing from one that hung.
    os.environ["NCCL_DEBUG"] = os.environ.get("NCCL_DEBUG") or "WARN"
    os.environ.setdefault("OXCCL_WARN_AFTER", "8")
    args.log.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, args.log.open("w") as log, ThreadPoolExecutor(len(lanes)) as pool:
        launcher = Launcher(args.library.resolve(), Path(scratch), log, args.budget)
        launcher.compile("one_gpu.c", "-ldl")
        launcher.compile("pool_allocator.c")
        try:
            running = [pool.submit(run_lane, lane, launcher) for lane in lanes]
            outcomes = Counter(verdict.outcome for lane in as_completed(running) for verdict in lane.result())
        finally:
            launcher.stop()
    print(f"{outcomes['passed']} passed, {outcomes['skipped']} skipped, {outcomes['FAILED']} failed; see {args.log}")
    sys.exit(outcomes["FAILED"] > 0 or outcomes["passed"] == 0)


if __name__ == "__main__":
    main()
