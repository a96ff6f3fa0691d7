"""Zeroes a library's GPU code for all architectures but one, in place, so that it packs small.

Usage: trim_fatbin.py LIBRARY ARCHITECTURE, as in 90 for sm_90.

The driver reads an image only if its header names the GPU's architecture, so the headers stay.
"""

import mmap
import re
import struct
import sys
from collections.abc import Iterator

# A fat binary starts with a magic number, version 1, a header length of 16, and its images' length.
FAT_BINARY = re.compile(re.escape(struct.pack("<IHH", 0xBA55ED50, 1, 16)) + b"(.{8})", re.S)
# An image starts with its header's length, its code's length, and its architecture.
IMAGE = struct.Struct("<4xIQ12xI")


def images(library: mmap.mmap) -> Iterator[tuple[int, slice]]:
    """Yields the architecture of each image, and where its code lies."""
    end = 0
    while fat_binary := FAT_BINARY.search(library, end):
        start = fat_binary.end()
        end = start + int.from_bytes(fat_binary[1], "little")
        while start < end:
            header, length, architecture = IMAGE.unpack_from(library, start)
            yield architecture, slice(start + header, start + header + length)
            start += header + length


def main(path: str, kept: str) -> None:
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as library:
        found = list(images(library))
        architectures = sorted({architecture for architecture, _ in found})
        if int(kept) not in architectures:
            sys.exit(f"{path} has no code for sm_{kept}, only for {architectures}")
        for architecture, code in found:
            if architecture != int(kept):
                library[code] = bytes(code.stop - code.start)


if __name__ == "__main__":
    main(*sys.argv[1:])
