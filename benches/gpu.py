#!/usr/bin/env python3
"""Compares oxccl's all-reduce with NCCL's, among ranks that share one GPU."""

import argparse
import lzma
import os
import shutil
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from figures import BENCHES, BUILD, RELEASE_LIBRARY, Figures, numbers, size_name, summary, write_json

HARNESS = BUILD / "gpu_all_reduce"
NCCL_SETTINGS = {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "CUDA_DEVICE_MAX_CONNECTIONS": "32"}
NCCL_TIMEOUT_S = 25
# Ours may have to compile its kernels.
OUR_TIMEOUT_S = 75


@dataclass(frozen=True)
class Layout:
    ranks: int
    kind: str

    def flags(self) -> list[str]:
        # Processes take turns on the GPU, which costs NCCL milliseconds a call.
        return ["-n", str(self.ranks), *(["-p", "-b", "8", "-r", "5"] if self.kind == "processes" else ["-r", "15"])]


@dataclass
class Run:
    figures: Figures
    failure: str | None


@dataclass
class Comparison:
    layout: Layout
    ours: Run
    # By NCCL_MAX_CTAS. A leading "=" sets NCCL_MIN_CTAS too, since a limit alone never adds blocks.
    nccl: dict[str, Run]

    def best_nccl(self, size: int, figure: str) -> tuple[float, str] | None:
        rows = {ctas: run.figures.by_size.get(size, {}) for ctas, run in self.nccl.items()}
        return min(((row[figure], ctas) for ctas, row in rows.items() if figure in row), default=None)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nccl", type=Path, help="NCCL's library, which may be packed as .xz (default: oxccl alone)")
    parser.add_argument("--library", type=Path, default=RELEASE_LIBRARY, help="default: target/release/libnccl.so")
    parser.add_argument("--threads", type=numbers, default=[2, 4, 8], help="rank counts, or 0 (default: 2,4,8)")
    parser.add_argument("--processes", type=numbers, default=[2], help="rank counts, or 0 (default: 2)")
    sizes = [8, *(64 << 2 * i for i in range(12))]
    parser.add_argument("--sizes", type=numbers, default=sizes, help="default: 8,64,256,1K,...,256M")
    parser.add_argument("--mode", choices=["eager", "graph", "both"], default="both")
    parser.add_argument("--ctas", help="NCCL's block limits, such as 16,32,=32 (default: a few that can be resident)")
    parser.add_argument("--budget", type=float, default=170, help="seconds after which nothing runs (default: 170)")
    parser.add_argument("--json", type=Path, default=BUILD / "gpu.json", help="default: target/benches/gpu.json")
    parser.add_argument("--build-only", action="store_true", help="build target/benches/gpu_all_reduce, and stop")
    return parser.parse_args()


def build_harness() -> None:
    sources = [BENCHES / "gpu_all_reduce.cu", BENCHES / "harness.h"]
    stamp, text = HARNESS.with_suffix(".source"), "".join(source.read_text() for source in sources)
    if HARNESS.exists() and stamp.exists() and stamp.read_text() == text:
        return
    BUILD.mkdir(parents=True, exist_ok=True)
    nvcc = shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    flags = ["-O2", "-std=c++17", "-arch=native", "-ldl", "-lpthread"]
    subprocess.run([nvcc, sources[0], "-o", HARNESS, *flags], check=True)
    stamp.write_text(text)


def unpack(library: Path) -> Path:
    if library.suffix != ".xz":
        return library
    unpacked = BUILD / "nvidia-libnccl.so.2"
    with lzma.open(library) as source, unpacked.open("wb") as target:
        shutil.copyfileobj(source, target)
    return unpacked


def block_limits(layout: Layout) -> list[str]:
    """The kernels of all threads must be resident at once, on about 128 multiprocessors. NCCL uses at most 64."""
    if layout.kind == "processes":
        return ["16", "=64"]
    most = max(min(128 // layout.ranks, 64), 4)
    return [str(most), f"={most}", str(most // 2), str(most // 4)]


def nccl_environment(ctas: str) -> dict[str, str]:
    limits = {"NCCL_MAX_CTAS": ctas.lstrip("="), **({"NCCL_MIN_CTAS": ctas[1:]} if ctas.startswith("=") else {})}
    return {**os.environ, **NCCL_SETTINGS, **limits}


def our_environment() -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not name.startswith("NCCL_")}
    return {name: value for name, value in kept.items() if name not in NCCL_SETTINGS}


def run_harness(library: Path, flags: list[str], environment: dict[str, str], timeout_s: float) -> Run:
    if timeout_s <= 0:
        return Run(Figures(), "skipped: the time budget is spent")
    try:
        command = [str(HARNESS), str(library), *flags]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout_s, check=False)
    except subprocess.TimeoutExpired:
        return Run(Figures(), f"ended after {timeout_s:.0f} s")
    cause = " | ".join(done.stderr.splitlines()[-2:])[-300:] or f"exit status {done.returncode}"
    return Run(Figures.parse(done.stdout), cause if done.returncode else None)


def show_times(comparison: Comparison, sizes: list[int], modes: list[str]) -> None:
    layout, ours = comparison.layout, comparison.ours.figures
    speedups: dict[str, dict[int, float]] = {mode: {} for mode in modes}
    print(f"\n{layout.ranks} {layout.kind}, microseconds; blocks are oxccl's / NCCL's, in a graph")
    print("bytes  bound" + "".join(f" |{mode:>7}    NCCL ctas     x" for mode in modes) + " | blocks")
    for size in sizes:
        row, nccl_row = ours.by_size.get(size, {}), {}
        copy_gbps = ours.overall.get("copy_gbps")
        line = f"{size_name(size):>5} {cell(copy_gbps and 2 * layout.ranks * size / copy_gbps / 1e3, 6)}"
        for mode in modes:
            our_us = row.get(f"{mode}_us")
            nccl_us, ctas = comparison.best_nccl(size, f"{mode}_us") or (None, "-")
            if nccl_us:
                nccl_row = comparison.nccl[ctas].figures.by_size[size]
            if our_us and nccl_us:
                speedups[mode][size] = nccl_us / our_us
            line += f" |{cell(our_us, 7)} {cell(nccl_us, 7)} {ctas:>4} {cell(speedups[mode].get(size), 5, 2)}"
        print(f"{line} | {cell(row.get('blocks'), 1, 0)}/{cell(nccl_row.get('blocks'), 1, 0)}")
    for mode in modes:
        print(f"{mode} speedup: {summary(speedups[mode])}")


def cell(value: float | None, width: int, digits: int = 1) -> str:
    return "-".rjust(width) if value is None else f"{value:{width}.{digits}f}"


def show_costs(comparison: Comparison) -> None:
    runs = {"oxccl": comparison.ours, **{f"NCCL {ctas}": run for ctas, run in comparison.nccl.items()}}
    costs = {name: run.figures.overall for name, run in runs.items() if run.figures.overall}
    print(
        "set-up ms, MiB a rank:", *(f"{name}: {c['setup_ms']:.0f}, {c['rank_mib']:.0f};" for name, c in costs.items())
    )
    for name, run in runs.items():
        if run.failure:
            print(f"{name} FAILED: {run.failure}")
    sys.stdout.flush()


def main() -> None:
    arguments = parse_arguments()
    deadline = time.monotonic() + arguments.budget
    build_harness()
    if arguments.build_only:
        return
    library = arguments.library.resolve(strict=True)
    nccl = unpack(arguments.nccl.resolve(strict=True)) if arguments.nccl else None

    def run(library: Path, flags: list[str], environment: dict[str, str], timeout_s: float) -> Run:
        return run_harness(library, flags, environment, min(timeout_s, deadline - time.monotonic()))

    # Fills the kernel cache, so that later set-up times are those of a machine that has run before.
    first = run(library, ["-s", "8", "-m", "eager"], our_environment(), OUR_TIMEOUT_S)
    if first.failure:
        sys.exit(f"oxccl FAILED: {first.failure}")
    gpu = subprocess.getoutput("nvidia-smi --query-gpu=name --format=csv,noheader").partition("\n")[0]
    overall = first.figures.overall
    print(f"{gpu}; copies at {overall['copy_gbps']:.0f} GB/s; oxccl's first set-up took {overall['setup_ms']:.0f} ms")

    layouts = [Layout(ranks, kind) for kind in ("threads", "processes") for ranks in vars(arguments)[kind] if ranks]
    comparisons = []
    for layout in layouts:
        flags = [*layout.flags(), "-s", ",".join(map(str, arguments.sizes)), "-m", arguments.mode]
        comparison = Comparison(layout, run(library, flags, our_environment(), OUR_TIMEOUT_S), {})
        if nccl:
            for ctas in arguments.ctas.split(",") if arguments.ctas else block_limits(layout):
                comparison.nccl[ctas] = run(nccl, flags, nccl_environment(ctas), NCCL_TIMEOUT_S)
        comparisons.append(comparison)
        show_times(comparison, arguments.sizes, ["eager", "graph"] if arguments.mode == "both" else [arguments.mode])
        show_costs(comparison)
        write_json(arguments.json, {"gpu": gpu, "first": overall, "comparisons": [asdict(c) for c in comparisons]})
    if any(comparison.ours.failure for comparison in comparisons):
        sys.exit(1)


if __name__ == "__main__":
    try:
        main()
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"gpu.py: {error}")
