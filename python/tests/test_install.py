"""The wheel and `package/install`, as C programs and their build systems see them."""

import base64
import hashlib
import importlib.metadata
import shlex
import sys
from pathlib import Path

import pytest

import oxccl
from installed import COMMAND, NAMES, PACKAGE, ROOT, SOURCES, install, needs_installation, run

pytestmark = needs_installation


@pytest.fixture(scope="module")
def moved_prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    listed = install("/opt/oxccl", folder, DESTDIR=folder / "stage").splitlines()
    assert set(map(Path, listed)) == set(filter(Path.is_file, (folder / "stage").rglob("*")))
    return (folder / "stage/opt/oxccl").rename(folder / "moved")


@pytest.fixture(params=["wheel", "prefix"])
def prefix(request, moved_prefix):
    return moved_prefix if request.param == "prefix" else Path(oxccl.get_prefix())


def assert_adds(program):
    """The program must find the library by itself."""
    assert run(COMMAND, "run", "-n", "3", "env", "-u", "LD_PRELOAD", "-u", "LD_LIBRARY_PATH", program) == "3\n3\n3"


@pytest.mark.parametrize(("name", "compiler"), [("oxccl", "cc"), ("nccl", "c++")])
def test_pkg_config(prefix, name, compiler, tmp_path):
    def ask(*words):
        return shlex.split(run("pkg-config", *words, name, PKG_CONFIG_PATH=prefix / "lib/pkgconfig"))

    assert ask("--modversion") == ["2.32.7" if name == "nccl" else importlib.metadata.version("oxccl")]
    flags = [*ask("--cflags", "--libs"), "-Wl,-rpath," + ask("--variable=libdir")[0]]
    run(compiler, SOURCES / "sum.c", *flags, "-o", tmp_path / "sum")
    assert_adds(tmp_path / "sum")


def test_cmake(prefix, tmp_path):
    run("cmake", "-S", SOURCES, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path)
    for program in ("by_oxccl", "by_nccl", "by_variables", "by_rccl"):
        assert_adds(tmp_path / program)


@pytest.mark.parametrize("name", NAMES)
def test_every_name_can_be_linked(name, tmp_path):
    folder = Path(oxccl.get_library()).parent
    flags = [f"-I{oxccl.get_include()}", f"-L{folder}", f"-l:{name}", f"-Wl,-rpath,{folder}"]
    run("cc", SOURCES / "sum.c", *flags, "-o", tmp_path / "sum")
    assert_adds(tmp_path / "sum")


def test_every_name_opens_one_copy():
    script = """if True:
        import ctypes, sys
        print(len({ctypes.cast(ctypes.CDLL(path).ncclAllReduce, ctypes.c_void_p).value for path in sys.argv[1:]}))
        print(*(line.split()[1] for line in open("/proc/self/maps") if "[stack]" in line))"""
    assert run(sys.executable, "-c", script, *(PACKAGE / "lib" / name for name in reversed(NAMES))) == "1\nrw-p"


def test_the_command_says_where_things_are(prefix):
    paths = [run(prefix / "bin/oxccl", "path", part) for part in ("library", "include", "prefix")]
    assert paths == [str(prefix.resolve() / below) for below in ("lib/libnccl.so", "include", "")]


def test_python_and_the_command_agree():
    assert Path(run(COMMAND, "path", "library")).samefile(oxccl.get_library())
    assert Path(run(sys.executable, "-m", "oxccl", "path", "include")).samefile(oxccl.get_include())


def test_every_header_is_installed(prefix):
    def headers(folder):
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.h")}

    assert headers(prefix / "include") == headers(ROOT / "include")


def test_the_record_lists_the_package():
    if PACKAGE.is_relative_to(ROOT / "python"):
        pytest.skip("an editable installation lists no files")
    recorded = {Path(file.locate()): file.hash for file in importlib.metadata.files("oxccl")}
    assert PACKAGE / "py.typed" in recorded
    for path in filter(Path.is_file, PACKAGE.rglob("*")):
        if path.suffix != ".pyc":
            assert base64.urlsafe_b64decode(recorded[path].value + "=") == hashlib.sha256(path.read_bytes()).digest()


def test_only_the_c_library_is_linked():
    system = ("libc.", "libm.", "libdl.", "libpthread.", "librt.", "libutil.", "libgcc_s.", "ld-linux")
    for path in [PACKAGE / "bin/oxccl", oxccl.get_library(), *PACKAGE.glob("_native*.so")]:
        needed = [line.split("[")[1] for line in run("readelf", "-d", path).splitlines() if "(NEEDED)" in line]
        # With an unwinder of its own, it would crash when glibc ends one of its threads.
        assert "libgcc_s.so.1]" in needed
        assert all(name.startswith(system) for name in needed), (path, needed)


@pytest.mark.parametrize("file", ["lib/libnccl.so.2", "include/nccl.h", "lib/pkgconfig/nccl.pc"])
def test_another_nccl_is_not_overwritten(file, tmp_path):
    theirs = tmp_path / "prefix" / file
    theirs.parent.mkdir(parents=True)
    theirs.write_text("NVIDIA's")
    assert f"{theirs} is not oxccl's" in install(tmp_path / "prefix", tmp_path, status=1)
    assert list(filter(Path.is_file, (tmp_path / "prefix").rglob("*"))) == [theirs]


def test_installing_again_replaces_the_files(moved_prefix, tmp_path):
    with (moved_prefix / "lib/libnccl.so").open("rb") as in_use:
        install(moved_prefix, tmp_path)
        assert not (moved_prefix / "lib/libnccl.so.2").samefile(f"/proc/self/fd/{in_use.fileno()}")


def test_the_installer_names_bad_arguments(tmp_path):
    assert "package/install PREFIX" in run(ROOT / "package/install", status=2)
    assert "package/install PREFIX" in install("--prefix=/opt", tmp_path, status=2, DESTDIR=tmp_path)
    assert "must be absolute" in install("opt", tmp_path, status=1, DESTDIR=tmp_path)
    assert f"{tmp_path}/oxccl is missing" in run(ROOT / "package/install", "--from", tmp_path, tmp_path, status=1)
