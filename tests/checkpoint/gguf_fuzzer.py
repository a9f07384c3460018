"""Damages the GGUF files in a folder, one at a time, and prints how many were read and how many refused.

It is a program, because the caps on memory and processor time hold for a whole process.
"""

import mmap
import os
import random
import resource
import sys
from itertools import pairwise
from pathlib import Path

from tokenseam.checkpoint.files import find_checkpoint
from tokenseam.checkpoint.gguf_header import read_gguf
from tokenseam.errors import TokenseamError

MEMORY, SECONDS = 2**28, 30
EDGES = [0, 1, 2, 4, 8, 9, 12, 31, 32, 255, *(2**power - less for power in (16, 20, 26, 31, 32, 63) for less in (0, 1))]


def damaged(whole, rng):
    data = bytearray(whole)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, width = rng.randrange(len(data) + 1), rng.choice([1, 4, 8])
        number = (rng.choice(EDGES) % 256**width).to_bytes(width, rng.choice(["little", "little", "big"]))
        copied = whole[(start := rng.randrange(len(whole))) : start + rng.randrange(64)]
        end, new = rng.choices(
            [(at + width, number), (at + 1, rng.randbytes(1)), (at + width, b""), (at, copied), (len(data), b"")],
            [8, 4, 1, 1, 1],
        )[0]
        data[at:end] = new
    return data


def is_read(path):
    try:
        tensors = read_gguf(find_checkpoint(path), path.name).tensors.values()
    except TokenseamError as error:
        assert len(str(error).splitlines()) == 1 and len(str(error)) < len(str(path)) + 500, error
        return False
    spans = sorted((each.path, each.offset, each.offset + each.size) for each in tensors if each.size)
    assert all(end <= file.stat().st_size for file, _, end in spans), spans
    assert all(one[0] != other[0] or one[2] <= other[1] for one, other in pairwise(spans)), spans
    return True


def main(folder, rounds):
    files = {path: path.read_bytes() for path in sorted(folder.iterdir())}
    held = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
    resource.setrlimit(resource.RLIMIT_AS, (held + MEMORY,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS,) * 2)
    read = 0
    for seed in range(rounds):
        rng = random.Random(seed)
        # A folder of its own keeps the reader's cache from answering.
        (place := folder / str(seed)).mkdir()
        chosen = rng.choice(list(files))
        for path, whole in files.items():
            (place / path.name).write_bytes(damaged(whole, rng) if path == chosen else whole)
        if seed % 10 == 0:
            # With room behind it, a damaged count is not stopped by the file's end.
            os.truncate(place / chosen.name, 2**24)
        try:
            read += is_read(place / chosen.name)
        except BaseException as error:
            error.add_note(f"The seed was {seed}.")
            raise
        for path in place.iterdir():
            path.unlink()
        place.rmdir()
    print(read, rounds - read)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
