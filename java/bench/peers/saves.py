"""How Python saves tensors and loads them, for the conversation that Peer.java describes.

The one argument is the device. A request names a folder, and a file of tensor sizes in bytes.
"""

import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

try:
    import torch
    from safetensors.torch import load_file, save_file
    from torch.distributed.checkpoint import FileSystemWriter, async_save
except ImportError as missing:
    print("skip", missing, flush=True)
    sys.exit()

DEVICE = sys.argv[1]
RUNS = 4


def synchronize() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    synchronize()
    start = time.perf_counter()
    result = work()
    synchronize()
    return time.perf_counter() - start, result


def random_tensors(sizes: list[int]) -> dict[str, Any]:
    return {
        f"b{index}": torch.empty(size // 8, dtype=torch.int64, device=DEVICE).random_()
        for index, size in enumerate(sizes)
    }


def safetensors(folder: Path, sizes: list[int]) -> list[list[float]]:
    """The seconds to save from the device, and to load onto it."""
    file = folder / "model.safetensors"
    tensors = random_tensors(sizes)
    saves, loads = [], []
    for _ in range(RUNS):
        saves.append(timed(lambda: save_file(tensors, str(file)))[0])
        seconds, loaded = timed(lambda: load_file(str(file), device=DEVICE))
        loads.append(seconds)
        file.unlink()
        if len(loaded) != len(tensors) or not torch.equal(loaded["b0"], tensors["b0"]):
            raise ValueError("safetensors loaded something else than it saved")
        del loaded
    return [saves, loads]


def distributed(folder: Path, sizes: list[int]) -> list[list[float]]:
    """The seconds that async_save holds its caller, and until its files are written.

    This is its documented fast path, in which one writer keeps its pinned staging buffers.
    """
    writer = FileSystemWriter(folder / "state", cache_staged_state_dict=True, thread_count=16)
    tensors = random_tensors(sizes)
    stalls, totals = [], []
    for _ in range(RUNS):
        stall, saving = timed(lambda: async_save(tensors, storage_writer=writer, no_dist=True))
        stalls.append(stall)
        totals.append(stall + timed(saving.result)[0])
        shutil.rmtree(folder / "state")
    return [stalls, totals]


def from_pinned(_: Path, sizes: list[int]) -> list[list[float]]:
    """The seconds to move tensors from pinned memory, with the caching allocator warm."""
    tensors = [tensor.cpu() for tensor in random_tensors(sizes).values()]
    if DEVICE == "cuda":
        tensors = [tensor.pin_memory() for tensor in tensors]

    def move() -> None:
        _ = [tensor.to(DEVICE, non_blocking=True, copy=True) for tensor in tensors]

    return [[timed(move)[0] for _ in range(22)][2:]]


def main() -> None:
    if DEVICE == "cuda" and not torch.cuda.is_available():
        print("skip PyTorch sees no GPU", flush=True)
        return
    random_tensors([1 << 20])
    synchronize()
    print("ok", flush=True)
    baselines = {"safetensors": safetensors, "async_save": distributed, "from_pinned": from_pinned}
    for line in sys.stdin:
        try:
            name, folder, listing = line.rstrip("\n").split("\t")
            sizes = [int(size) for size in Path(listing).read_text().split()]
            figures = baselines[name](Path(folder), sizes)
            if DEVICE == "cuda":
                torch.cuda.empty_cache()
            print("ok", *(",".join(map(str, samples)) for samples in figures), flush=True)
        except Exception as error:
            print("error", repr(error), flush=True)


if __name__ == "__main__":
    main()
