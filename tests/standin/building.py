"""Makes a virtual environment with this Python's packages and commands, in which torch has the stand-in.

An environment reaches every Python that a test starts, also under SLURM, and leaves PYTHONPATH to the test.
"""

import hashlib
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from contextlib import suppress
from importlib import metadata
from pathlib import Path

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / "build" / "standin"
TORCH_RELEASE = "2.13"  # whose private C++ and Python the stand-in is written against


class BuildError(Exception):
    pass


def environment():
    """The environment's folder. It is built once for each state of the sources and of torch."""
    torch = metadata.distribution("torch")
    sources = [path.read_text() for path in (Path(__file__), *sorted((HERE / "csrc").iterdir()))]
    digest = hashlib.sha256(repr((sources, torch.version, sys.executable, HERE)).encode()).hexdigest()
    folder = CACHE / digest[:12]
    if not folder.exists():
        print("Building the CUDA stand-in, which takes about half a minute.", file=sys.stderr)
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as temporary:
            draft = Path(temporary) / "environment"
            _fill(draft, torch, python=folder / "bin" / "python")
            with suppress(OSError):  # another process was quicker
                draft.rename(folder)
    return folder


def _fill(folder, torch, python):
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    _compile(torch, packages / "libcuda_standin.so")
    (packages / "cuda_standin").symlink_to(HERE / "cuda_standin")
    (packages / "cuda_standin.pth").write_text(
        f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n"
        "import cuda_standin; cuda_standin.install()\n"
    )
    for command in Path(sysconfig.get_path("scripts")).iterdir():
        with command.open("rb") as file:
            first_line = file.readline(1000)
            if first_line.startswith(b"#!") and b"python" in first_line:
                (own := folder / "bin" / command.name).write_bytes(f"#!{python}\n".encode() + file.read())
                own.chmod(0o755)


def _compile(torch, library):
    home = Path(torch.locate_file("torch"))
    if (home / "lib" / "libtorch_cuda.so").exists():
        raise BuildError(f"The CUDA stand-in needs a CPU build of torch, not {torch.version}. Use `make test-gpu`.")
    if not shutil.which("g++"):
        raise BuildError("The CUDA stand-in needs g++. On Debian or Ubuntu: sudo apt-get install g++")
    command = ["g++", "-std=c++20", "-shared", "-fPIC", "-DUSE_DISTRIBUTED", "-o", library, HERE / "csrc/standin.cpp"]
    command += ["-isystem", home / "include", "-isystem", home / "include/torch/csrc/api/include"]
    command += [f"-L{home / 'lib'}", f"-Wl,-rpath,{home / 'lib'}", "-Wl,--no-undefined", "-ltorch_cpu", "-lc10"]
    if subprocess.run(command).returncode:
        raise BuildError(
            f"The CUDA stand-in does not compile against torch {torch.version}. It uses private C++ of torch "
            f"{TORCH_RELEASE}: bring tests/standin/csrc up to date, by the compiler's messages above."
        )
