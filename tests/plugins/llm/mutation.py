"""Loads and runs damaged copies of GGUF files, under a cap on memory and time.

    python -m tests.plugins.llm.mutation SEED TRIALS FILE...

It prints how each trial ended. Anything but a result or a KernportError ends the process.
"""

import faulthandler
import resource
import struct
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import gguf
import numpy as np

import kernport as kp
from kernport_llm import Model

MEMORY = 1 << 30  # bytes of heap, for files of under 1 MB
SECONDS = 30  # for one trial, which takes milliseconds

EDGES = [0, 1, 2, 3, 8, 9, 31, 32, 255, 256, 2**16, 2**20, 2**24, 2**31 - 1, 2**31, 2**32 - 1]
EDGES += [2**32, 2**40, 2**62, 2**63, 2**64 - 1]
EDGES += struct.unpack("<5I", struct.pack("<5f", np.nan, np.inf, -1, 3e38, 1e-45))


def fields(path):
    """(offset, size) of the header's numbers and names, by a reader that is not ours."""
    reader = gguf.GGUFReader(path)
    found = []
    for field in [*reader.fields.values(), *(tensor.field for tensor in reader.tensors[:14])]:
        at = field.offset
        for part in field.parts[:9]:  # or the vocabulary would get nearly every mutation
            numbers = part.size if part.itemsize > 1 else 1
            found += [(at + index * part.itemsize, part.itemsize) for index in range(numbers)]
            at += part.nbytes
    return found, reader.data_offset


def mutated(original, places, header, rng):
    data = bytearray(original)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        at, size = places[rng.integers(len(places))]
        old = int.from_bytes(data[at : at + size], "little")
        match rng.integers(8):
            case 0:
                at = rng.integers(header)
                data[at : at + 1] = rng.bytes(1)
                continue
            case 1:
                data[at : at + rng.integers(9)] = rng.bytes(rng.integers(9))
                continue
            case 2 | 3:
                new = [old + 1, old - 1, old * 2, old // 2][rng.integers(4)]
            case 4:
                new = old ^ 1 << int(rng.integers(8 * size))
            case _:
                new = EDGES[rng.integers(len(EDGES))]
        data[at : at + size] = (new % 256**size).to_bytes(size, "little")
    return data


def use(path):
    model = Model.load(path)
    list(model.generate_ids([3, 4], max_tokens=2, temperature=0))
    with suppress(kp.Unsupported):  # Some of the models have no tokenizer.
        model.tokenize("hello")


def main(seed, trials, *paths):
    warnings.simplefilter("ignore", RuntimeWarning)  # A damaged number may well overflow.
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    for source in map(Path, paths):
        original, (places, header) = source.read_bytes(), fields(source)
        for trial in range(int(trials)):
            faulthandler.dump_traceback_later(SECONDS, exit=True)
            print(source.name, trial, end=" ", flush=True)
            rng = np.random.default_rng([int(seed), trial])
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, source.name)
                path.write_bytes(mutated(original, places, header, rng))
                try:
                    use(path)
                    print("ran")
                except kp.KernportError:
                    print("refused")


if __name__ == "__main__":
    main(*sys.argv[1:])
