"""Installs the peers, times them beside oxccl on checked data, and writes JSON, plots and the manual's tables."""

import argparse
import shlex
import signal
import subprocess
import sys
from collections.abc import Callable, Collection
from pathlib import Path

import gpu
import host
import peers
import publish
import pytorch
import tables
import targets
from figures import BUILD, numbers, size_name
from results import CannotRun, Result

PARTS: dict[str, Callable[[host.Plan, Result], None]] = {
    "host": host.two_ranks,
    "crowded": host.crowded,
    "many": host.many_cores,
    "tcp": host.over_tcp,
    "pytorch": pytorch.all_reduce,
    "ddp": pytorch.train_on_cpu,
    "gpu": gpu.threads,
    "gpu_windows": gpu.windows,
    "gpu_processes": gpu.processes,
    "gpu_ddp": pytorch.train_on_gpu,
}


def some_of(names: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if not set(text.split(",")) <= set(names):
            raise argparse.ArgumentTypeError(f"expected some of {','.join(names)}")
        return [name for name in names if name in text.split(",")]

    return parse


def existing(text: str) -> Path:
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return Path(text).absolute()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benches/run", description=__doc__)
    add = parser.add_argument
    actions = "measure (the default), fetch the peers' wheels, or publish the results that are in --out"
    add("action", nargs="?", choices=["measure", "fetch", "publish"], default="measure", help=actions)
    add("--publish", action="store_true", help="after measuring, rewrite the manual's tables and plots")
    add("--quick", action="store_true", help="3 rounds, and fewer of the peers' settings")
    add("--only", type=some_of(PARTS), default=list(PARTS), metavar="PARTS", help=f"some of {','.join(PARTS)}")
    add("--peers", type=some_of(peers.PACKAGES), default=list(peers.PACKAGES), help=",".join(peers.PACKAGES))
    add("--collectives", type=some_of(host.COLLECTIVES), default=host.COLLECTIVES, help="for the part host")
    add("--ranks", type=numbers, default=[], help="for the parts that take several counts")
    add("--sizes", type=numbers, default=[], help="such as 8,4K,16M")
    add("--rounds", type=int, help="default: 5")
    add("--out", type=Path, default=BUILD / "results", help="default: target/benches/results")
    add("--wheels", type=Path, default=BUILD / "wheels", help="where fetch puts them; default: target/benches/wheels")
    add("--offline", action="store_true", help="install only from --wheels")
    add("--library", type=existing, help="oxccl's libnccl.so (default: build it)")
    add("--package", type=existing, help="a folder that holds the Python package oxccl (default: build it)")
    add("--nccl", type=existing, help="NVIDIA's library, which may be packed as .xz (default: install it)")
    add("--python", type=existing, help="an interpreter that has PyTorch (default: this one, installing PyTorch)")
    arguments = parser.parse_args()
    arguments.rounds = (3 if arguments.quick else 5) if arguments.rounds is None else arguments.rounds
    if not 1 <= arguments.rounds <= 85 or not all(2 <= ranks <= 64 for ranks in arguments.ranks):
        parser.error("--rounds must be from 1 to 85, and --ranks from 2 to 64")
    if any(size <= 0 or size % 4 for size in arguments.sizes):
        parser.error("--sizes must be positive multiples of 4")
    return arguments


def processor() -> str:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    facts = {name.strip(): value.strip() for name, _, value in lines}
    name = facts.get("model name", "an Arm processor")
    model = f" (family {facts['cpu family']}, model {facts['model']})" if "cpu family" in facts else ""
    return f"{len(peers.cores())} cores of {name}{model}"


def command_for(part: str, arguments: argparse.Namespace) -> str:
    """What repeats the part, without this machine's paths."""
    words = ["benches/run", "--only", part, *["--quick"] * arguments.quick, "--rounds", str(arguments.rounds)]
    for flag, default in {"sizes": [], "ranks": [], "collectives": host.COLLECTIVES}.items():
        chosen = getattr(arguments, flag)
        words += [f"--{flag}", ",".join(map(size_name if flag == "sizes" else str, chosen))] * (
            list(chosen) != list(default) and (flag != "collectives" or part == "host")
        )
    return shlex.join(words)


def measure(arguments: argparse.Namespace) -> tuple[dict[str, Result], bool]:
    """Also says whether all that could run did so. One part's failure does not stop the others."""
    given = arguments.library, arguments.package, arguments.nccl, arguments.python
    found = peers.Peers(arguments.peers, arguments.wheels, arguments.offline, *given)
    plan = host.Plan(found, arguments.quick, arguments.rounds, arguments.sizes, arguments.ranks, arguments.collectives)
    results, endings, is_well = {}, [], True
    for part in arguments.only:
        result = Result(part, processor(), command_for(part, arguments))
        (arguments.out / f"{part}.json").unlink(missing_ok=True)
        try:
            PARTS[part](plan, result)
        except CannotRun as why:
            endings.append(f"Skipped {part}: {why}")
        except (OSError, subprocess.SubprocessError) as error:
            endings.append(f"FAILED {part}: {error}")
            is_well = False
        else:
            publish.save(result, arguments.out)
            print(f"\n## {part}\n\n{tables.markdown(result)}", flush=True)
            results[part], is_well = result, is_well and not result.has_failed
    print("", tables.table(["Case", "Aim", "Measured", "Met"], targets.rows(results)), "", *endings, sep="\n")
    return results, is_well


def main() -> None:
    arguments = parse_arguments()
    # So that a launcher is told to end its ranks.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    BUILD.mkdir(parents=True, exist_ok=True)
    try:
        if arguments.action == "fetch":
            peers.fetch(arguments.wheels, arguments.peers)
        elif arguments.action == "publish":
            paths = [path for part in arguments.only if (path := arguments.out / f"{part}.json").exists()]
            if not paths:
                raise OSError(f"{arguments.out} holds no results")
            publish.publish({path.stem: Result.load(path) for path in paths})
        else:
            results, is_well = measure(arguments)
            if not is_well:
                sys.exit("benches/run: a part failed" + ", so nothing is published" * arguments.publish)
            if arguments.publish:
                publish.publish(results)
    except (OSError, subprocess.SubprocessError) as error:
        sys.exit(f"benches/run: {error}")


if __name__ == "__main__":
    main()
