#!/usr/bin/env python3
"""Packs a build with FIRSTDIFF_CUDA=ON for a machine that has a GPU but no network and no build libraries.

That machine supplies the driver, cuBLAS, Python, and a glibc no older than this one's.
"""

import argparse
import lzma
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
MOST_BYTES = 40_000_000  # so that it and a checkout fit where only 64 MiB may be sent
SCRIPTS = ("prove.py", "checks.py", "logbook.py", "results.py", "peer.py")
K_QUANTS = "oracles/qwen3_5_q4_k_m/model.gguf"  # a mix of types, from llama.cpp's quantiser
PROGRAMS = (
    "bin/firstdiff",
    "lib/firstdiff/firstdiff-guard",
    "lib/firstdiff/firstdiff-worker",
    *(f"lib/firstdiff/{engine}{kind}.so" for engine in ("cuda", "cuda-sim") for kind in ("", "-mutant")),
    "lib/firstdiff/reference.so",
    "tests/kernels_test",
    "tests/kernels_test_cuda",
    "tests/engine_bench_sim",
    "bench/engine_bench",
)
# These belong to the other machine.
HOST_LIBRARIES = r"lib(c|m|dl|rt|pthread|resolv|gcc_s|cuda|cublas|cublasLt)\.so"


def copy_programs(build: Path, root: Path) -> None:
    for name in PROGRAMS:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(build / name, root / name)
    listing = subprocess.check_output(["ldd", *(build / name for name in PROGRAMS)], text=True)
    (root / "lib/system").mkdir()
    for name, path in set(re.findall(r"^\s*(\S+) => (/\S+)", listing, re.M)):
        if not re.match(HOST_LIBRARIES, name):
            shutil.copy(path, root / "lib/system" / name)


def fetch_transformers(folder: Path, python: str) -> bool:
    """With what it imports, less what comes with PyTorch or only serves downloads."""
    command = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-compile",
        "--no-warn-conflicts",
        "--only-binary=:all:",
    ]
    command += ["--python-version", python, "--target", str(folder), "transformers>=5.17,<6"]
    if subprocess.run(command, check=False).returncode != 0:
        return False
    for pattern in ("numpy*", "hf_xet*", "bin"):
        for path in folder.glob(pattern):
            shutil.rmtree(path)
    return True


def pack(root: Path, archive: Path) -> int:
    # The programs share most of their code, which only a long window finds.
    filters = [{"id": lzma.FILTER_LZMA2, "preset": 3, "dict_size": 64 << 20}]
    with lzma.open(archive, "wb", filters=filters) as packed, tarfile.open(fileobj=packed, mode="w|") as tar:
        tar.add(root, root.name)
    return archive.stat().st_size


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--out", type=Path, default=Path("out/firstdiff-gpu.tar.xz"))
    parser.add_argument("--python", default="3.12", help="the other machine's version, for transformers")
    parser.add_argument("--no-transformers", action="store_true", help="rely on the other machine's own")
    arguments = parser.parse_args()
    if absent := [name for name in PROGRAMS if not (arguments.build / name).exists()]:
        parser.error(f"{arguments.build} lacks {', '.join(absent)}; build the target gpu_bundle")

    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "firstdiff-gpu")
        copy_programs(arguments.build, root)
        for name in SCRIPTS:
            shutil.copy(HERE / name, root)
        shutil.copytree(
            HERE.parents[1] / "python/firstdiff",
            root / "adapter",
            ignore=shutil.ignore_patterns("__pycache__"),
        )
        (root / K_QUANTS).parent.mkdir(parents=True)
        shutil.copy(HERE.parents[1] / "fixtures" / K_QUANTS, root / K_QUANTS)
        peer = not arguments.no_transformers and fetch_transformers(root / "python", arguments.python)
        size = pack(root, arguments.out)
        if size > MOST_BYTES and peer:
            peer = False
            shutil.rmtree(root / "python")
            size = pack(root, arguments.out)
    print(f"{arguments.out}: {size / 1e6:.1f} MB, {'with' if peer else 'without'} transformers")
    if size > MOST_BYTES:
        print(f"That is over {MOST_BYTES / 1e6:.0f} MB.", file=sys.stderr)
        return 1
    print(f"On the other machine: tar xf {arguments.out.name} && python3 firstdiff-gpu/prove.py")
    return 0


if __name__ == "__main__":
    sys.exit(main())
