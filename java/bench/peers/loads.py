"""How fast InstantTensor loads a file, for the conversation that Peer.java describes.

The one argument is the device. The one request names a file, as LoadSuite.java's own loader's does.
"""

import sys
import time

try:
    import torch
    from instanttensor import safe_open
except ImportError as missing:
    print("skip", missing, flush=True)
    sys.exit()


def load(file: str, size: int) -> float:
    start = time.perf_counter()
    with safe_open([file], framework="pt", device=0) as opened:
        tensors = dict(opened.tensors())
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    if sum(tensor.nbytes for tensor in tensors.values()) != size:
        raise ValueError("InstantTensor loaded only part of the file")
    return seconds


def main() -> None:
    if sys.argv[1] != "cuda":
        print("skip it needs a GPU", flush=True)
        return
    torch.zeros(1, device="cuda")
    torch.cuda.synchronize()
    print("ok", flush=True)
    _, file, size = input().split("\t")
    first = load(file, int(size))
    ended = time.time()
    print("ok", first, ended, ",".join(str(load(file, int(size))) for _ in range(3)), flush=True)


if __name__ == "__main__":
    main()
