"""The aims for speed, and how a result measures up to them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from figures import size_name
from host import COLLECTIVES
from results import Result, Series, mean, worst

KIB, MIB = 1 << 10, 1 << 20
# Within 5% is a tie.
TIE = 0.95

# The figure in words, and whether it meets the aim.
Verdict = tuple[str, bool]


class NotMeasured(Exception):
    pass


@dataclass(frozen=True)
class Target:
    part: str
    case: str
    aim: str
    judge: Callable[[Result], list[Verdict]]

    def row(self, result: Result) -> list[str] | None:
        try:
            verdicts = self.judge(result)
        except NotMeasured:
            return None
        is_met = all(is_met for _, is_met in verdicts)
        return [self.case, self.aim, "; ".join(text for text, _ in verdicts), "yes" if is_met else "**no**"]


def some(series: Series) -> Series:
    if not series:
        raise NotMeasured
    return series


def on_average(series: Series, aim: float, at_least: float = 0) -> Verdict:
    least = worst(some(series))
    text = f"{mean(series):.2f}x" + (f", least {least.speedup:.2f}x at {size_name(least.size)}" if at_least else "")
    return text, mean(series) >= aim and least.speedup >= at_least


def everywhere(series: Series, aim: float) -> Verdict:
    least = worst(some(series))
    return f"least {least.speedup:.2f}x at {size_name(least.size)}", least.speedup >= aim


def share(series: Series, aim: float) -> Verdict:
    least = worst(some(series)).speedup
    return f"{int(least * 100)}%", least >= aim


def each(result: Result, ending: str, judge: Callable[[Series], Verdict], **sizes: int) -> list[Verdict]:
    """A verdict for each number of ranks. One that lacks its series has missed the aim."""
    verdicts = []
    for name in (name for name in result.series if name.endswith(ending)):
        series = result.between(name, **sizes)
        text, is_met = judge(series) if series else ("not measured", False)
        verdicts.append((f"{name.split()[0]}: {text}", is_met))
    if not verdicts:
        raise NotMeasured
    return verdicts


def other_collectives(result: Result) -> list[Verdict]:
    means = {name: mean(some(result.between(name))) for name in COLLECTIVES[1:]}
    missed = {name: it for name, it in means.items() if it < 1.3}
    met = [it for it in means.values() if it >= 1.3]
    text = f"{len(met)} of {len(means)} reach it" + (f", with {min(met):.2f}x to {max(met):.2f}x" if met else "")
    return [(text, not missed), *((f"`{name}` {it:.2f}x", False) for name, it in missed.items())]


def exposed(result: Result) -> list[Verdict]:
    (point,) = some([point for series in result.series.values() for point in series])
    text = f"{point.ours / 1e3:.1f} ms against {point.theirs / 1e3:.1f}"
    return [(text + ", a tie" * (TIE <= point.speedup <= 1 / TIE), point.speedup > 1 / TIE)]


def on_one_gpu(part: str, memory: str) -> list[Target]:
    def target(mode: str, words: str, aim: float) -> Target:
        def judge(result: Result) -> list[Verdict]:
            return each(result, mode, lambda series: on_average(series, aim, TIE), least=KIB)

        return Target(part, f"2, 4 and 8 threads on one GPU, {memory}, {words}", f"{aim}x NCCL, never behind", judge)

    return [target("eager", "eager", 2), target("graph", "in graphs", 1.5)]


TARGETS = [
    Target(
        "host",
        "All-reduce, 2 ranks on 2 cores",
        "1.7x the fastest of three MPIs, never behind",
        lambda it: [on_average(it.between("all_reduce"), 1.7, TIE)],
    ),
    Target(
        "host",
        "The same on windows, from 256K",
        "2x that MPI",
        lambda it: [on_average(it.between("on windows", 256 * KIB), 2, TIE)],
    ),
    Target("host", "Every other collective", "1.3x that MPI", other_collectives),
    Target(
        "crowded",
        "8 ranks on 2 cores, up to 1M",
        "2x Open MPI",
        lambda it: [on_average(it.between("8 ranks", most=MIB), 2, TIE)],
    ),
    Target(
        "many",
        "8 and 16 ranks on 16 cores",
        "2x Open MPI",
        lambda it: each(it, "ranks", lambda series: on_average(series, 2)),
    ),
    Target(
        "many",
        "The same on windows, from 16M",
        "80% of a copy's speed",
        lambda it: each(it, "a copy", lambda series: share(series, 0.8), least=16 * MIB),
    ),
    Target(
        "tcp",
        "2 ranks over loopback TCP",
        "1.2x Open MPI",
        lambda it: [on_average(it.between("Open MPI's best"), 1.2)],
    ),
    Target(
        "pytorch",
        "2 ranks through PyTorch",
        "10x Gloo up to 1M, and 3x above",
        lambda it: [everywhere(it.between("Gloo", most=MIB), 10), everywhere(it.between("Gloo", MIB + 1), 3)],
    ),
    Target("ddp", "A DDP step on the CPU", "Less exposed time than Gloo", exposed),
    *on_one_gpu("gpu", "plain buffers"),
    *on_one_gpu("gpu_windows", "windows"),
    Target(
        "gpu_windows",
        "The same at 256M",
        "88% of the bound",
        lambda it: each(it, "bound", lambda series: share(series, 0.88), least=256 * MIB),
    ),
    Target(
        "gpu_processes",
        "2 processes on one GPU, up to 16M",
        "10x NCCL",
        lambda it: [everywhere(it.between("2 processes, eager", most=16 * MIB), 10)],
    ),
    Target(
        "gpu_processes",
        "2, 4 and 8 processes on one GPU",
        "Ahead of NCCL at every size",
        lambda it: each(it, "eager", lambda series: everywhere(series, 1)),
    ),
    Target("gpu_ddp", "A DDP step on one GPU", "Less exposed time than NCCL", exposed),
]


def rows(results: Mapping[str, Result]) -> list[list[str]]:
    """Those of the targets that `results` bear on."""
    return [row for it in TARGETS if it.part in results and (row := it.row(results[it.part]))]
