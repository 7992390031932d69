"""`oxccl run` puts our library in NCCL's place."""

import shutil
import signal
import subprocess
import sys

import pytest

from installed import ABI_VERSION, COMMAND, NAMES, PACKAGE, SOURCES, environment, install, needs_installation, run

pytestmark = needs_installation


@pytest.fixture(scope="module")
def rival(tmp_path_factory):
    """A folder with another NCCL, and with `version`, a program that finds it by RPATH as PyTorch does."""
    folder, source = tmp_path_factory.mktemp("rival"), SOURCES / "version.c"
    run("cc", "-shared", "-fPIC", "-DRIVAL", source, "-Wl,-soname,libnccl.so.2", "-o", folder / "libnccl.so.2")
    flags = [f"-L{folder}", "-l:libnccl.so.2", "-ldl", f"-Wl,-rpath,{folder},--disable-new-dtags"]
    run("cc", "-fPIC", source, *flags, "-o", folder / "version")
    assert run(folder / "version", LD_LIBRARY_PATH=PACKAGE / "lib") == "1 once"
    return folder


@pytest.fixture(scope="module", params=["wheel", "target", "prefix", "a prefix"])
def command(request, tmp_path_factory):
    if request.param == "wheel":
        return COMMAND
    folder = tmp_path_factory.mktemp("command")
    if request.param == "target":
        shutil.copytree(PACKAGE / "lib", folder, symlinks=True, dirs_exist_ok=True, ignore=lambda *_: ["oxccl"])
        return shutil.copy(PACKAGE / "bin/oxccl", folder)
    install(folder / request.param, folder)
    (folder / "link").symlink_to(folder / request.param / "bin/oxccl")
    return folder / "link"


def test_ours_answers_however_it_is_asked_for(command, rival):
    assert run(command, "run", "--", rival / "version") == f"{ABI_VERSION} once"
    assert run(command, "run", "-n", "2", rival / "version").splitlines() == [f"{ABI_VERSION} once"] * 2
    for name in NAMES:
        assert run(command, "run", rival / "version", name, LD_LIBRARY_PATH=rival) == f"{ABI_VERSION} once"


@pytest.mark.parametrize("name", NAMES[:2])
def test_preloading_by_hand(name, rival):
    assert run(rival / "version", LD_PRELOAD=PACKAGE / "lib" / name) == f"{ABI_VERSION} once"


def test_ours_answers_pytorch_under_torchrun(tmp_path):
    if pytest.importorskip("torch").version.cuda is None:
        pytest.skip("this PyTorch has no NCCL")
    (tmp_path / "train.py").write_text("""if True:
        import torch
        print(torch.distributed.ProcessGroupNCCL.get_runtime_nccl_version(), len(torch.cuda.nccl.unique_id()))
        print(*{line.split()[-1] for line in open("/proc/self/maps") if "libnccl" in line})""")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--master-port", "0"]
    version, loaded = run(COMMAND, "run", "--", *torchrun, tmp_path / "train.py").splitlines()
    # PyTorch may also open its own NCCL by path. That has another version, and comes after ours.
    assert version == "(2, 32, 7) 128"
    assert str(PACKAGE.resolve() / "lib/libnccl.so") in loaded.split()


def test_the_loaders_variables_are_kept(rival):
    ours, theirs = run(COMMAND, "path", "library"), rival / "libnccl.so.2"
    show = ["run", "printenv", "LD_PRELOAD"]
    assert run(COMMAND, *show) == run(COMMAND, "run", COMMAND, *show) == ours
    assert run(COMMAND, *show, LD_PRELOAD="libm.so.6 libdl.so.2") == f"libm.so.6:libdl.so.2:{ours}"
    assert run(COMMAND, *show, LD_PRELOAD=f"libm.so.6:{theirs}") == f"libm.so.6:{ours}:{theirs}"
    folder = run(COMMAND, "run", "printenv", "LD_LIBRARY_PATH", LD_LIBRARY_PATH="")
    assert ours.startswith(folder.removesuffix("/oxccl"))
    assert run(COMMAND, "run", "printenv", "LD_LIBRARY_PATH", LD_LIBRARY_PATH="/a:/b") == f"{folder}:/a:/b"


def test_the_status_is_the_programs():
    run(COMMAND, "run", "sh", "-c", "exit 7", status=7)
    run(COMMAND, "run", "sh", "-c", "kill -TERM $$", status=-signal.SIGTERM)
    assert "cannot start no-such-program" in run(COMMAND, "run", "no-such-program", status=127)
    assert "Permission denied" in run(COMMAND, "run", SOURCES / "sum.c", status=126)


def test_signals_reach_the_program():
    ignored = ["grep", "SigIgn", "/proc/self/status"]
    assert run(COMMAND, "run", *ignored) == run(*ignored)
    words = [COMMAND, "run", "sh", "-c", "trap 'exit 3' USR1; echo ready; read line"]
    with subprocess.Popen(words, env=environment(), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGUSR1)
        assert process.wait(60) == 3


def test_a_lone_command_says_how_to_get_the_library(rival, tmp_path):
    for folder in ("bin", "lib"):
        (tmp_path / folder).mkdir()
    command = shutil.copy(PACKAGE / "bin/oxccl", tmp_path / "bin")
    shutil.copy(rival / "libnccl.so.2", tmp_path / "lib/libnccl.so")
    assert run(command, "run", "true", status=1).endswith(f"package/install {tmp_path}")
    assert "NCCL is not replaced" in run(command, "run", "-n", "1", "sh", "-c", "exit 5", status=5)


def test_a_path_that_the_loader_would_split_is_refused(tmp_path):
    install(tmp_path / "a:b", tmp_path)
    assert "has a colon" in run(tmp_path / "a:b/bin/oxccl", "run", "true", status=1)
