"""The parts that compare oxccl with the MPIs, in turn in the same processes."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from figures import Figures, numbers
from peers import MPIS, Mpi, Peers, Variables, cores, need_cores
from results import CannotRun, Result, pair, toughest

COLLECTIVES = (
    *("all_reduce", "reduce_scatter", "all_gather", "broadcast", "reduce", "barrier"),
    *("all_to_all", "all_to_all_v", "gather", "scatter", "sendrecv"),
)
SIZES = numbers("8,64,256,1K,4K,16K,64K,256K,1M,4M,16M,64M,128M")


@dataclass
class Plan:
    """What the flags ask of every part. An empty list leaves the choice to it."""

    peers: Peers
    is_quick: bool
    rounds: int
    sizes: list[int]
    ranks: list[int]
    collectives: Sequence[str]

    def workload(self, sizes: Sequence[int] = SIZES) -> list[str]:
        return [",".join(map(str, self.sizes or sizes)), str(self.rounds)]


def announce(*words: object) -> None:
    print("timing", ", ".join(str(word) for word in words if word), file=sys.stderr, flush=True)


def settings_of(mpi: Mpi, plan: Plan, collectives: Sequence[str]) -> list[tuple[str, Variables, Sequence[str]]]:
    """The runs of which an MPI gets the best, each with its label and its collectives."""
    runs = [(label, variables, collectives) for label, variables in mpi.copyings().items()]
    if "all_reduce" in collectives and not plan.is_quick:
        copying, base, _ = runs[-1]
        runs += [(f"{copying}, {name}", {**base, **it}, ["all_reduce"]) for name, it in mpi.algorithms().items()]
    return runs


def compare(
    mpi: Mpi, plan: Plan, ranks: int, collectives: Sequence[str], sizes: Sequence[int] = SIZES, crowd_on: int = 0
) -> dict[str, Figures]:
    """Each run's figures, by the peer and its settings. The first has its defaults."""
    program, runs = [mpi.build("host_harness"), plan.peers.library], {}
    for label, variables, timed in settings_of(mpi, plan, collectives):
        announce(f"{ranks} ranks", mpi.version, label)
        words = [",".join(timed), *plan.workload(sizes), "yield" if crowd_on else "spin"]
        output = mpi.run(ranks, [*program, *words], variables, crowd_on)
        runs[", ".join(filter(None, [mpi.version, label]))] = Figures.parse(output)
    return runs


def add(
    result: Result, name: str, runs: dict[str, Figures], collective: str = "all_reduce", ours: str = "oxccl"
) -> None:
    series = (pair(run.by_size, f"{collective}.{ours}", f"{collective}.mpi", peer) for peer, run in runs.items())
    result.series[name] = toughest(series)


def two_ranks(plan: Plan, result: Result) -> None:
    need_cores(2)
    everyone: dict[str, Figures] = {}
    for name, title in MPIS.items():
        try:
            mpi = plan.peers.mpi(name)
        except CannotRun as why:
            result.notes.append(f"{title} is left out: {why}.")
            continue
        runs = compare(mpi, plan, 2, plan.collectives)
        result.peers.append(mpi.version)
        add(result, title, runs)
        everyone |= runs
    if not everyone:
        raise CannotRun("no MPI could be installed")
    for collective in plan.collectives:
        add(result, collective, everyone, collective)
    add(result, "on windows", everyone, ours="window")
    first = next(iter(everyone.values()))
    result.series["bf16"] = pair(first.by_size, "all_reduce.bf16", "all_reduce.oxccl", "oxccl in f32")
    # These tell a machine whose cores are near from one whose cores are far.
    steps = [
        row["barrier.oxccl"] for run in everyone.values() for row in run.by_size.values() if "barrier.oxccl" in row
    ]
    result.facts = {"least_barrier_us": min(steps), "most_barrier_us": max(steps)} if steps else {}


def crowded(plan: Plan, result: Result) -> None:
    need_cores(2)
    mpi = plan.peers.mpi("openmpi")
    result.peers.append(mpi.version)
    for ranks in plan.ranks or [8]:
        runs = compare(mpi, plan, ranks, ["all_reduce"], [size for size in SIZES if size <= 1 << 20], crowd_on=2)
        add(result, f"{ranks} ranks", runs)
        result.facts = next(iter(runs.values())).overall


def many_cores(plan: Plan, result: Result) -> None:
    most, processors = max(plan.ranks or [16]), sum(map(len, cores()))
    if processors < most:
        raise CannotRun(f"it needs {most} cores or hardware threads, and this machine has {processors}")
    mpi = plan.peers.mpi("openmpi")
    result.peers.append(mpi.version)
    for ranks in plan.ranks or [8, 16]:
        runs = compare(mpi, plan, ranks, ["all_reduce"])
        add(result, f"{ranks} ranks", runs)
        add(result, f"{ranks} ranks on windows", runs, ours="window")
        copies = (pair(run.by_size, "all_reduce.window", "all_reduce.copy", "a copy") for run in runs.values())
        result.series[f"{ranks} ranks on windows, against a copy"] = toughest(copies)


def over_tcp(plan: Plan, result: Result) -> None:
    need_cores(2)
    mpi = plan.peers.mpi("openmpi")
    result.peers.append(mpi.version)
    program: list[str | Path] = [mpi.build("tcp_harness"), plan.peers.library, *plan.workload()]
    only_tcp = {"NCCL_NET": "Socket", "OMPI_MCA_btl": "tcp,self", "OMPI_MCA_btl_tcp_if_include": "lo"}
    announce("TCP", mpi.version, "plain sockets")
    defaults = Figures.parse(mpi.run(2, [*program, "sockets"], only_tcp))
    runs = {mpi.version: defaults}
    for label, variables in mpi.algorithms().items():
        announce("TCP", mpi.version, label)
        runs[f"{mpi.version}, {label}"] = Figures.parse(mpi.run(2, program, {**only_tcp, **variables}))
    add(result, "Open MPI's defaults", {mpi.version: defaults})
    add(result, "Open MPI's best", runs)
    result.series["Plain sockets"] = pair(defaults.by_size, "all_reduce.oxccl", "all_reduce.sockets", "plain sockets")
