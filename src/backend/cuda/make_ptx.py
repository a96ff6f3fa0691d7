"""Renews builtin.ptx from builtin.cu. Needs pip, and neither a GPU nor a CUDA toolkit.

It compiles with the first CUDA 12 release, whose PTX every later driver accepts. The file's
first line is a digest of the source and of the PTX. With --check, which needs no compiler, this
fails if either has changed since.
"""

import ctypes
import hashlib
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
WHEELS = ["nvidia-cuda-nvrtc-cu12==12.0.140", "nvidia-cuda-nvcc-cu12==12.0.140"]


def compile_to_ptx(libraries: Path, source: bytes) -> bytes:
    ctypes.CDLL(str(libraries / "libnvrtc-builtins.so.12.0"))
    nvrtc = ctypes.CDLL(str(libraries / "libnvrtc.so.12"))
    program = ctypes.c_void_p()

    def text(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.value

    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"builtin.cu", 0, None, None)
    options = (ctypes.c_char_p * 1)(b"--gpu-architecture=compute_60")
    if nvrtc.nvrtcCompileProgram(program, len(options), options) != 0:
        sys.exit(text("ProgramLog").decode())
    return text("PTX")


def stamp(ptx: bytes) -> bytes:
    digest = hashlib.sha256((HERE / "builtin.cu").read_bytes() + ptx).hexdigest()
    return f"// make_ptx.py: {digest}".encode()


def check() -> None:
    first_line, _, ptx = (HERE / "builtin.ptx").read_bytes().partition(b"\n")
    if first_line != stamp(ptx):
        sys.exit(f"builtin.ptx was not made from this builtin.cu. Run python3 {__file__}")


def renew() -> None:
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--target", folder, *WHEELS], check=True)
        nvidia = Path(folder, "nvidia")
        source = (HERE / "builtin.cu").read_bytes()
        ptx = HERE / "builtin.ptx"
        compiled = compile_to_ptx(nvidia / "cuda_nvrtc/lib", source)
        ptx.write_bytes(stamp(compiled) + b"\n" + compiled)
        ptxas = nvidia / "cuda_nvcc/bin/ptxas"
        for arch in ("sm_60", "sm_90"):
            assemble = [str(ptxas), "-v", "-arch", arch, "-o", f"{folder}/cubin", str(ptx)]
            subprocess.run(assemble, check=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["--check"]:
        check()
    else:
        renew()
