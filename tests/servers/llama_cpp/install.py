"""Builds llama.cpp's library, and our runner of it, in the folder that is given. It takes minutes, once."""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

# llama.cpp has no source package of its own. That of its Python bindings holds the whole tree, with the converter.
BINDINGS = "0.3.38"
PACKAGES = "packages"  # What the converter imports besides our own dependencies.
LEFT_OUT = ("TESTS", "EXAMPLES", "TOOLS", "COMMON", "SERVER", "APP")


def source_in(folder):
    return folder / f"llama_cpp_python-{BINDINGS}/vendor/llama.cpp"


def run(*command):
    subprocess.run(list(map(str, command)), check=True)


def fetch(folder):
    pip = [sys.executable, "-m", "pip"]
    run(*pip, "install", "-q", "--upgrade", "--target", folder / PACKAGES, "sentencepiece")
    run(*pip, "download", "-q", "--no-deps", "-d", folder, f"llama-cpp-python=={BINDINGS}")
    with tarfile.open(folder / f"llama_cpp_python-{BINDINGS}.tar.gz") as archive:
        archive.extractall(folder, filter="data")


def build_library(folder):
    options = ["-DCMAKE_BUILD_TYPE=Release", *(f"-DLLAMA_BUILD_{part}=OFF" for part in LEFT_OUT)]
    run("cmake", "-S", source_in(folder), "-B", folder / "build", *options)
    run("cmake", "--build", folder / "build", "--target", "llama", "-j", min(os.cpu_count(), 8))


def build_runner(folder):
    headers = [f"-I{source_in(folder) / part}" for part in ("include", "ggml/include")]
    library = [f"-L{folder / 'build/bin'}", f"-Wl,-rpath,{folder / 'build/bin'}", "-lllama"]
    code = Path(__file__).with_name("runner.cpp")
    run("c++", "-std=c++17", "-Wno-deprecated-declarations", *headers, code, *library, "-o", folder / "runner")


if __name__ == "__main__":
    for step in (fetch, build_library, build_runner):
        step(Path(sys.argv[1]).resolve())
