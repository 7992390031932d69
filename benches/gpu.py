"""The parts that compare oxccl's all-reduce with NCCL's, among ranks that share one GPU."""

import ctypes
import lzma
import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from figures import BENCHES, BUILD, Figures, numbers
from host import Plan, announce
from peers import ONLY_LOOPBACK, Variables
from results import CannotRun, Point, Result, mean, toughest

HARNESS = BUILD / "gpu_all_reduce"
SIZES = numbers("1K,4K,16K,64K,256K,1M,4M,16M,64M,256M")
NCCL_SETTINGS = {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "CUDA_DEVICE_MAX_CONNECTIONS": "32"}
# The harness ends ranks that stall. This is for the harness itself.
RUN_SECONDS = 120


def need_gpu(result: Result) -> None:
    status, names = subprocess.getstatusoutput("nvidia-smi --query-gpu=name --format=csv,noheader")
    if status or not names:
        raise CannotRun("it needs an NVIDIA GPU, and nvidia-smi finds none")
    result.machine = names.splitlines()[0]


def build_harness() -> None:
    sources = [BENCHES / name for name in ("gpu_all_reduce.cu", "gpu_rank.h", "harness.h")]
    stamp, text = HARNESS.with_suffix(".source"), "".join(source.read_text() for source in sources)
    if HARNESS.exists() and stamp.exists() and stamp.read_text() == text:
        return
    nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    if not nvcc:
        raise CannotRun("it needs nvcc")
    flags = ["-O2", "-std=c++17", "-arch=native", "-ldl", "-lpthread"]
    subprocess.run([nvcc, sources[0], "-o", HARNESS, *flags], check=True)
    stamp.write_text(text)


def unpack(library: Path) -> Path:
    if library.suffix != ".xz":
        return library
    unpacked = BUILD / "nvidia-libnccl.so.2"
    if not unpacked.exists() or unpacked.stat().st_mtime != library.stat().st_mtime:
        with lzma.open(library) as source, unpacked.open("wb") as target:
            shutil.copyfileobj(source, target)
        shutil.copystat(library, unpacked)
    return unpacked


def version_of(library: Path) -> str:
    code = ctypes.c_int()
    ctypes.CDLL(str(library)).ncclGetVersion(ctypes.byref(code))
    return f"NCCL {code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"


def block_limits(ranks: int, are_processes: bool) -> dict[str, Variables]:
    """NCCL's settings, the likeliest first. A limit alone never adds blocks, and all threads' must be resident."""
    most = 64 if are_processes else max(min(128 // ranks, 64), 4)
    exact: dict[str, Variables] = {f"{most} blocks": {"NCCL_MAX_CTAS": str(most), "NCCL_MIN_CTAS": str(most)}}
    limits = [16] if are_processes else [most, most // 2, most // 4]
    return exact | {f"at most {limit} blocks": {"NCCL_MAX_CTAS": str(limit)} for limit in limits}


def run_harness(library: Path, flags: Sequence[str], variables: Variables) -> tuple[Figures, str]:
    """What it measured, and why it failed if it did. Of NCCL's variables, only `variables` are set."""
    kept = {name: it for name, it in os.environ.items() if not name.startswith("NCCL_") and name not in NCCL_SETTINGS}
    environment, command = {**kept, **ONLY_LOOPBACK, **variables}, [str(HARNESS), str(library), *flags]
    try:
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=RUN_SECONDS)
    except subprocess.TimeoutExpired:
        return Figures(), f"it was ended after {RUN_SECONDS} s"
    cause = "; ".join(done.stderr.splitlines()[-2:])[-300:] or f"exit status {done.returncode}"
    return Figures.parse(done.stdout), cause if done.returncode else ""


def compare(plan: Plan, result: Result, ranks: int, kind: str, flags: list[str]) -> None:
    layout = f"{ranks} {kind}"
    flags = [*flags, "-n", str(ranks), "-s", plan.workload(SIZES)[0]]
    announce(result.part, layout)
    ours, failure = run_harness(plan.peers.library, flags, {})
    if failure:
        result.notes.append(f"oxccl failed with {layout}: {failure}.")
        result.has_failed = True
    nccl = {}
    for label, limits in list(block_limits(ranks, kind == "processes").items())[: 2 if plan.is_quick else None]:
        nccl[label], failure = run_harness(unpack(plan.peers.nccl), flags, {**NCCL_SETTINGS, **limits})
        result.notes += [f"NCCL failed with {layout} and {label}: {failure}."] * bool(failure)

    def bound(size: int) -> float:
        return 2 * ranks * size / ours.overall["copy_gbps"] / 1e3

    for mode in ("eager", "graph"):
        times = {size: row[f"{mode}_us"] for size, row in ours.by_size.items() if f"{mode}_us" in row}
        result.series[f"{layout}, {mode}"] = toughest(
            [Point(size, us, theirs, f"NCCL, {label}")]
            for label, run in nccl.items()
            for size, us in times.items()
            if (theirs := run.by_size.get(size, {}).get(f"{mode}_us"))
        )
        if mode == "graph" and times:
            bounds = [Point(size, us, round(bound(size), 3), "the bound") for size, us in times.items()]
            result.series[f"{layout}, against the bound"] = bounds
    if kind == "threads" and (eager := result.series[f"{layout}, eager"]):
        launch = result.facts[f"{layout}, launch_us"] = ours.overall["launch_us"]
        ideal = [Point(it.size, max(launch, bound(it.size)), it.theirs, it.peer) for it in eager]
        result.facts[f"{layout}, ideal"] = round(mean(ideal), 3)
    for library, runs in ("oxccl", [ours]), ("NCCL", list(nccl.values())):
        costs = [{**run.overall, **run.by_size[max(run.by_size)]} for run in runs if run.by_size]
        for cost in ("setup_ms", "rank_mib", "blocks"):
            if known := [it[cost] for it in costs if cost in it]:
                result.facts[f"{layout}, {library}, {cost}"] = max(known) if cost == "blocks" else min(known)


def prepare(plan: Plan, result: Result) -> None:
    need_gpu(result)
    result.peers.append(version_of(unpack(plan.peers.nccl)))
    build_harness()
    # Fills the kernel cache, so that later set-up times are those of a machine that has run before.
    first, failure = run_harness(plan.peers.library, ["-s", "8", "-m", "eager"], {})
    if failure:
        raise OSError(f"oxccl failed: {failure}")
    result.facts["copy_gbps"] = first.overall["copy_gbps"]


def threads(plan: Plan, result: Result) -> None:
    prepare(plan, result)
    for ranks in plan.ranks or [2, 4, 8]:
        compare(plan, result, ranks, "threads", ["-r", str(3 * plan.rounds)])


def windows(plan: Plan, result: Result) -> None:
    prepare(plan, result)
    for ranks in plan.ranks or [2, 4, 8]:
        compare(plan, result, ranks, "threads", ["-r", str(3 * plan.rounds), "-w"])


def processes(plan: Plan, result: Result) -> None:
    prepare(plan, result)
    for ranks in plan.ranks or [2, 4, 8]:
        # Processes take turns on the GPU, which costs NCCL milliseconds a call and rank.
        compare(plan, result, ranks, "processes", ["-r", str(plan.rounds), "-p", "-b", str(max(16 // ranks, 1))])
