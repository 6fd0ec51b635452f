"""The build's decisions, with stand-in compilers. `.ci/installs` runs the real thing, route by route."""

import importlib
import os
import platform
import re
import shutil
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not (ROOT / "buildtools").is_dir(), reason="needs Linux and the source tree"
)

NVCC = """#!/bin/sh
case "$1" in
  --version) echo "Cuda compilation tools, release {release}, V{release}.88" ;;
  --dryrun) echo '#$ TOP={top}/bin/..' >&2 ;;
  *) {compile} ;;
esac
"""
WRITE_THE_OUTPUT = 'while [ "$1" != -o ]; do shift; done; touch "$2"'


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, tmp_path):
    for name in ("WHITEN_NO_CUDA", "WHITEN_NO_CPU_EXTENSION", "TORCH_CUDA_ARCH_LIST", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    for name in ("MAMBA_EXE", "CONDA_EXE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("WHITEN_CUDA_DRIVER", "13.0")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "toolkit"))
    monkeypatch.setenv("CXX", str(fake_toolkit(tmp_path / "host")))


@pytest.fixture
def backend(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path, str(ROOT)])
        module = importlib.import_module("buildtools.backend")
    # A compiler from PyPI may be installed beside the tests.
    monkeypatch.setattr(sys, "path", [p for p in sys.path if not Path(p, "nvidia/cu13/bin/nvcc").exists()])
    return module


def fake_toolkit(root, release="13.0", top=None, compile=WRITE_THE_OUTPUT):
    nvcc = root / "bin" / "nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text(NVCC.format(release=release, top=top or root, compile=compile))
    nvcc.chmod(0o755)
    return nvcc


def architectures(backend, release=(13, 0)):
    flags = backend.cuda.architecture_flags(backend.cuda.Toolkit(Path("nvcc"), Path(), release))
    return [flag.split("code=")[-1] for flag in flags]


@pytest.mark.parametrize(
    ("listed", "codes"),
    [
        ("", ["sm_80", "sm_90", "compute_90"]),
        ("8.6", ["sm_86"]),
        ("9.0a;12.0+PTX", ["sm_90a", "sm_120", "compute_120"]),
        ("7.5 8.0  8.0", ["sm_80"]),
        ("Turing;Hopper", ["sm_90", "compute_90"]),
    ],
)
def test_architectures(backend, monkeypatch, listed, codes):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    assert architectures(backend) == codes


@pytest.mark.parametrize(
    ("driver", "release", "added"),
    [
        ("12.8", (12, 9), ["sm_100", "sm_120"]),
        ("13.0", (13, 1), ["sm_100", "sm_120"]),
        ("12.8", (12, 8), []),
        ("12.4", (12, 8), []),
    ],
)
def test_new_gpus_get_machine_code_if_the_driver_cannot_read_the_ptx(
    backend, monkeypatch, driver, release, added
):
    monkeypatch.setenv("WHITEN_CUDA_DRIVER", driver)
    assert architectures(backend, release) == ["sm_80", "sm_90", "compute_90", *added]


@pytest.mark.parametrize(("listed", "message"), [("7.5", "8.0 or newer"), ("8.0;sm_90", "'sm_90'")])
def test_unusable_architectures_are_an_error(backend, monkeypatch, listed, message):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    with pytest.raises(SystemExit, match=message):
        architectures(backend)


@pytest.mark.parametrize(("release", "from_pypi"), [(None, True), ("11.5", True), ("12.4", False)])
def test_the_compiler_comes_from_pypi_only_without_a_usable_toolkit(backend, tmp_path, release, from_pypi):
    if release:
        fake_toolkit(tmp_path / "toolkit", release)
    assert ("nvidia-cuda-nvcc==13.0.*" in backend.get_requires_for_build_wheel()) == from_pypi


def test_a_wrapper_on_the_path_leads_to_its_toolkit(backend, monkeypatch, tmp_path):
    wrapper = fake_toolkit(tmp_path / "wrapper", top=tmp_path / "real")
    monkeypatch.delenv("CUDA_HOME")
    monkeypatch.setenv("PATH", str(wrapper.parent))
    assert backend.cuda.find_toolkit() == backend.cuda.Toolkit(wrapper, tmp_path / "real", (13, 0))


def test_the_compiler_from_pypi_is_found(backend, monkeypatch, tmp_path):
    nvcc = fake_toolkit(tmp_path / "site" / "nvidia" / "cu13")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "site")])
    assert backend.cuda.find_toolkit().nvcc == nvcc


@pytest.mark.parametrize(("fact", "value"), [("system", "Darwin"), ("machine", "riscv64")])
def test_nothing_is_built_or_fetched_where_no_kernel_can_run(backend, monkeypatch, fact, value):
    monkeypatch.setattr(platform, fact, lambda: value)
    assert value in backend.cuda.reason_to_skip()
    assert value in importlib.import_module("buildtools.cpu").reason_to_skip()
    assert backend.get_requires_for_build_wheel() == []


@pytest.mark.parametrize(
    ("driver", "release", "is_used"),
    [("12.4", "13.0", False), ("12", "12.9", True), ("13.0", "12.4", True), ("11.8", "13.0", True)],
)
def test_a_toolkit_is_used_unless_it_shuts_out_a_cuda_12_driver(
    backend, monkeypatch, tmp_path, driver, release, is_used
):
    monkeypatch.setenv("WHITEN_CUDA_DRIVER", driver)
    fake_toolkit(tmp_path / "toolkit", release)
    assert (backend.cuda.find_toolkit() is not None) == is_used
    assert not any("nvidia" in name for name in backend.get_requires_for_build_wheel())


@pytest.mark.parametrize(
    ("variable", "value", "wanted"),
    [("WHITEN_CUDA_DRIVER", "550.54", "CUDA version"), ("WHITEN_NO_CUDA", "no", "0 or 1")],
)
def test_a_misspelt_variable_is_an_error(backend, monkeypatch, variable, value, wanted):
    monkeypatch.setenv(variable, value)
    with pytest.raises(SystemExit, match=f"{variable}.*{wanted}"):
        backend.get_requires_for_build_wheel()


@pytest.mark.parametrize(
    ("answer", "expected"), [("*version = 12040; return 0;", "(12, 4)"), ("return 34;", "None")]
)
def test_the_driver_is_asked_for_its_version(monkeypatch, tmp_path, answer, expected):
    """34 is what a toolkit's stub of the library answers."""
    source = f"int cuDriverGetVersion(int* version) {{ {answer} }}"
    compiler = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compiler, input=source, text=True, check=True)
    monkeypatch.delenv("WHITEN_CUDA_DRIVER")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    ask = "from buildtools import driver; print(driver.cuda_version())"
    assert subprocess.check_output([sys.executable, "-c", ask], cwd=ROOT, text=True).strip() == expected


def build_wheel(tmp_path, **environment):
    """Build a copy of the source in a folder whose name needs quoting; return the log and the files."""
    source = tmp_path / "a $ource: tree"
    for folder in ("whiten", "csrc", "buildtools"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for file in ("setup.py", "pyproject.toml"):
        shutil.copy(ROOT / file, source)
    (source / "README.md").touch()
    result = subprocess.run(
        [sys.executable, "-c", "from buildtools.backend import build_wheel; build_wheel('dist')"],
        cwd=source,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if result.returncode:
        return result.stdout, None
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        return result.stdout, set(wheel.namelist())


def extensions(files):
    return {file.split(".")[0] for file in files if file.endswith(".so")}


def test_the_wheel_holds_the_whole_package_and_nothing_else(tmp_path):
    fake_toolkit(tmp_path / "toolkit")
    log, files = build_wheel(tmp_path)
    assert files, log
    modules = {path.relative_to(ROOT).as_posix() for path in (ROOT / "whiten").rglob("*.py")}
    assert modules | {"whiten/py.typed"} <= files
    assert extensions(files) == {"whiten/_C", "whiten/_cpu"}
    assert {file.split("/")[0] for file in files if ".dist-info/" not in file} == {"whiten"}


def fake_conda(tmp_path, action):
    client = tmp_path / "conda"
    client.write_text(f'#!/bin/sh\nwhile [ "$1" != -p ]; do shift; done; {action}\n')
    client.chmod(0o755)
    return str(client)


@pytest.mark.slow
def test_for_a_cuda_12_driver_the_compiler_is_fetched_and_then_removed(tmp_path):
    fake_toolkit(tmp_path / "toolkit", "13.0")
    fake_toolkit(tmp_path / "channel", "12.8")
    client = fake_conda(tmp_path, f'cp -r "{tmp_path}/channel" "$2"')
    log, files = build_wheel(tmp_path, WHITEN_CUDA_DRIVER="12.2", MAMBA_EXE=client)
    assert files and "whiten/_C" in extensions(files), log
    assert re.search(r"CUDA 13\.0.*driver", log)
    assert not Path(re.search(r"CUDA extension with (.+) \(CUDA 12\.8\)", log)[1]).exists()


@pytest.mark.slow
@pytest.mark.parametrize("has_client", [False, True])
def test_if_it_cannot_be_fetched_the_build_gives_the_documented_commands(tmp_path, has_client):
    fake_toolkit(tmp_path / "toolkit", "13.0")
    failing = {"MAMBA_EXE": fake_conda(tmp_path, "exit 1")} if has_client else {}
    log, files = build_wheel(tmp_path, WHITEN_CUDA_DRIVER="12.2", PATH=str(tmp_path / "empty"), **failing)
    commands = re.search(r"```sh\n(micromamba .*?)```", (ROOT / "docs" / "install.md").read_text(), re.DOTALL)
    assert files is None
    assert textwrap.indent(commands[1], "    ") in log


@pytest.mark.slow
@pytest.mark.parametrize(
    ("environment", "message", "expected"),
    [
        ({}, "CUDA extension.*WHITEN_NO_CUDA=1", {"whiten/_cpu"}),
        ({"WHITEN_NO_CPU_EXTENSION": "1"}, "CPU extension.*WHITEN_NO_CPU_EXTENSION=1", set()),
        ({"CXX": "absent++"}, "CPU extension.*compiler.*absent", set()),
    ],
)
def test_without_cuda_the_wheel_needs_no_compiler_and_says_what_it_lacks(
    tmp_path, environment, message, expected
):
    log, files = build_wheel(tmp_path, WHITEN_NO_CUDA="1", **environment)
    assert re.search(message, log)
    assert files and extensions(files) == expected


@pytest.mark.slow
@pytest.mark.parametrize("opt_out", ["WHITEN_NO_CUDA", "WHITEN_NO_CPU_EXTENSION"])
def test_a_compile_error_fails_the_build_and_is_shown_with_the_way_around_it(tmp_path, opt_out):
    broken = fake_toolkit(tmp_path / "toolkit", compile="echo 'error: expected a semicolon' >&2; exit 2")
    cpu_only = {"WHITEN_NO_CUDA": "1", "CXX": str(broken)}
    log, files = build_wheel(tmp_path, **({} if opt_out == "WHITEN_NO_CUDA" else cpu_only))
    assert files is None and "expected a semicolon" in log and f"{opt_out}=1" in log
