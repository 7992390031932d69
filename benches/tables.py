"""A result as Markdown, for the terminal and for docs/performance.md."""

from collections.abc import Mapping, Sequence

from figures import size_name
from host import COLLECTIVES
from peers import MPIS
from results import Result, Series, mean, worst


def row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join([row(titles), "|---" * len(titles) + "|", *map(row, rows)]) if rows else ""


def time(microseconds: float) -> str:
    return f"{microseconds:,.{(microseconds < 100) + (microseconds < 10)}f}"


def by_size(speedups: Mapping[str, Series], times: Mapping[str, Series] | None = None) -> str:
    """oxccl's times in the first series, the peer's in `times`, and each series' speedups. Those below 1 are bold."""
    speedups, times = ({name: it for name, it in (group or {}).items() if it} for group in (speedups, times))
    if not speedups:
        return ""
    columns = {"oxccl, µs": {point.size: time(point.ours) for point in next(iter(speedups.values()))}}
    columns |= {f"{name}, µs": {point.size: time(point.theirs) for point in it} for name, it in times.items()}
    for name, series in speedups.items():
        columns[name] = {it.size: ("{:.2f}" if it.speedup >= 1 else "**{:.2f}**").format(it.speedup) for it in series}
    sizes = sorted({size for column in columns.values() for size in column})
    rows = [[size_name(size), *(column.get(size, "") for column in columns.values())] for size in sizes]
    means = ["Geometric mean", *[""] * (1 + len(times)), *(f"{mean(series):.2f}" for series in speedups.values())]
    return table(["Bytes", *columns], [*rows, means])


def host(result: Result) -> list[str]:
    named = {"Over the fastest": "all_reduce", **{name: name for name in MPIS.values()}, "On windows": "on windows"}
    others = [
        [f"`{name}`", f"{mean(series):.2f}", f"{worst(series).speedup:.2f}", behind(series)]
        for name in COLLECTIVES[1:]
        if (series := result.between(name))
    ]
    facts = []
    if bf16 := result.between("bf16"):
        facts.append(f"bf16 moves {mean(bf16):.0%} as many bytes a second as f32, by geometric mean.")
    if result.facts:
        facts.append("A barrier took {least_barrier_us:.2f} to {most_barrier_us:.2f} µs.".format(**result.facts))
    return [
        by_size({title: result.between(name) for title, name in named.items()}),
        table(["Collective", "Over the fastest", "At worst", "Behind at"], others),
        " ".join(facts),
    ]


def behind(series: Series) -> str:
    return ", ".join(size_name(point.size) for point in series if point.speedup < 0.95)


def crowded(result: Result) -> list[str]:
    costs = (
        "Set-up takes {first_setup_ms:.1f} ms the first time, and {setup_ms:.1f} ms after that. After all-reduces a"
        " rank holds\n{rank_kib:,.0f} KiB, and a lone rank {lone_rank_kib:.0f} KiB."
    )
    return [by_size(result.series), costs.format(**result.facts)]


def pytorch(result: Result) -> list[str]:
    over_gloo = {f"Over {name}": series for name, series in result.series.items() if name.startswith("Gloo")}
    return [by_size(over_gloo, {name.title(): result.between(name) for name in ("floor", "bare")})]


def ddp(result: Result) -> list[str]:
    ((peer, (point,)),) = result.series.items()
    times = (f"{us / 1e3:.1f}" for us in (result.facts["step_us"], point.theirs, point.ours))
    titles = "Gradients, MiB", "A step that sends nothing, ms", f"Exposed on {peer}, ms", "Exposed on oxccl, ms"
    return [table(titles, [[f"{point.size / 2**20:.0f}", *times]])]


def gpu(result: Result) -> list[str]:
    layouts = list(dict.fromkeys(name.partition(",")[0] for name in result.series))

    def costs(layout: str, cost: str) -> str:
        both = (result.facts.get(f"{layout}, {library}, {cost}") for library in ("oxccl", "NCCL"))
        return " / ".join("?" if it is None else f"{it:.0f}" for it in both)

    named = {"blocks": "Most blocks a rank", "setup_ms": "Least set-up, ms", "rank_mib": "Least device MiB a rank"}
    rows = [[title, *(costs(layout, cost) for layout in layouts)] for cost, title in named.items()]
    limits = {"launch_us": "An empty kernel from each, µs", "ideal": "An ideal library's eager mean"}
    for fact, title in limits.items():
        if all(f"{layout}, {fact}" in result.facts for layout in layouts):
            rows.append([title, *(f"{result.facts[f'{layout}, {fact}']:.2f}" for layout in layouts)])
    return [
        by_size({name: series for name, series in result.series.items() if not name.endswith("bound")}),
        table(["oxccl / NCCL", *layouts], rows),
        f"Copies moved {result.facts['copy_gbps']:,.0f} GB/s, read plus written.",
    ]


def markdown(result: Result) -> str:
    special = {"host": host, "crowded": crowded, "pytorch": pytorch, "ddp": ddp, "gpu_ddp": ddp}
    blocks = special.get(result.part, gpu if result.part.startswith("gpu") else lambda it: [by_size(it.series)])(result)
    source = f"From `{result.command}`, on {result.machine},\nbeside {', '.join(result.peers)}."
    return "\n\n".join(filter(None, [source, *blocks, "\n".join(result.notes)]))
