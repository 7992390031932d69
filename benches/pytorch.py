"""The parts that go through PyTorch, where the peer is a backend in the same processes."""

import tempfile

from figures import BENCHES, Figures
from gpu import NCCL_SETTINGS, need_gpu, unpack
from host import Plan, announce
from peers import Variables, need_cores, output_of
from results import Point, Result, pair, toughest


def run(plan: Plan, result: Result, script: str, words: list[str], variables: Variables) -> Figures:
    python, finding = plan.peers.python
    if not result.peers:
        version = "import importlib.metadata as it; print('PyTorch', it.version('torch'), end='')"
        result.peers.append(output_of([python, "-c", version], finding))
    announce(result.part, *(word for word in words if word.isalpha()))
    with tempfile.TemporaryDirectory() as folder:
        return Figures.parse(output_of([python, BENCHES / script, folder, *words], {**finding, **variables}))


def all_reduce(plan: Plan, result: Result) -> None:
    need_cores(2)
    for route in ["memory"] if plan.is_quick else ["memory", "tcp"]:
        variables = {"OXCCL_DEVICE": "cpu", **({"NCCL_NET": "Socket"} if route == "tcp" else {})}
        words = [*plan.workload(), route]
        bindings = ["bound"] if plan.is_quick else ["bound", "unbound"]
        runs = {it: run(plan, result, "torch_all_reduce.py", [*words, it], variables).by_size for it in bindings}
        gloo = toughest(pair(rows, "oxccl", "gloo", f"Gloo, {binding}") for binding, rows in runs.items())
        result.series["Gloo" if route == "memory" else "Gloo, both over TCP"] = gloo
        for yardstick in ("floor", "bare") if route == "memory" else ():
            result.series[yardstick] = pair(runs["bound"], "oxccl", yardstick, yardstick)


def train(plan: Plan, result: Result, device: str, peer: str, variables: Variables) -> None:
    figures = run(plan, result, "torch_ddp.py", [device, str(3 * plan.rounds)], variables)
    ((size, row),) = figures.by_size.items()
    # No step is shorter for communicating, so a difference below a microsecond is noise.
    ours, theirs = (max(row[name], 1) for name in ("oxccl", "peer"))
    result.series[peer] = [Point(size, ours, theirs, peer)]
    result.facts = {"step_us": row["step"]}


def train_on_cpu(plan: Plan, result: Result) -> None:
    need_cores(2)
    train(plan, result, "cpu", "Gloo", {"OXCCL_DEVICE": "cpu"})


def train_on_gpu(plan: Plan, result: Result) -> None:
    need_gpu(result)
    # PyTorch's own NCCL may be too old to share a GPU.
    train(plan, result, "cuda", "NCCL", {**NCCL_SETTINGS, "LD_PRELOAD": str(unpack(plan.peers.nccl))})
