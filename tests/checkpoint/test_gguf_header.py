"""The GGUF reader, on sound files and on damaged ones."""

import os
import struct
import subprocess
import sys
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFEndian, GGUFReader, GGUFWriter
from gguf_models import write_gguf

from tokenseam import TokenseamError
from tokenseam.checkpoint.files import find_checkpoint
from tokenseam.checkpoint.gguf_header import fetch_header, read_gguf, read_header
from tokenseam.checkpoint.gguf_types import TENSOR_TYPES

F32, Q8_0, NEW = 0, 8, 99
UINT8, UINT32, STRING, ARRAY = 0, 4, 8, 9


def text(value):
    return struct.pack("<Q", len(value)) + value.encode()


def entry(key, kind, layout, *values):
    return text(key) + struct.pack(f"<I{layout}", kind, *values)


def row(name, shape=(8,), kind=F32, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def header(entries=(), rows=(), counts=None):
    data = b"GGUF" + struct.pack("<IQQ", 3, *(counts or (len(rows), len(entries)))) + b"".join([*entries, *rows])
    return data + bytes(-len(data) % 32)


def placed(path):
    return {
        each.name: (each.tensor_type.name, tuple(each.shape), path, each.data_offset, each.n_bytes)
        for each in GGUFReader(path).tensors
    }


@pytest.mark.parametrize("endianess", GGUFEndian)
def test_the_header_is_what_the_package_reads(tmp_path, endianess):
    metadata = {"text": "写", "flag": True, "count": 7, "share": 0.5, "texts": ["a", ""], "nested": [[1, 2], [3]]}
    tensors = {"matrix": np.ones((2, 3), np.float32), "row": np.ones(4, np.float16)}
    path = write_gguf(tmp_path / "model.gguf", metadata, tensors, endianess=endianess)
    found = read_header(path)
    assert found.metadata == {"general.architecture": "llama"} | metadata
    assert (found.tensors, found.is_big_endian) == (placed(path), endianess == GGUFEndian.BIG)


@pytest.mark.parametrize("alignment", [32, 256])
def test_each_type_lies_where_the_package_put_it(tmp_path, alignment):
    writer, rng, stored = GGUFWriter(path := tmp_path / "model.gguf", "llama"), np.random.default_rng(0), {}
    writer.add_custom_alignment(alignment)
    for kind in GGMLQuantizationType:
        if kind in TENSOR_TYPES:
            stored[kind.name] = rng.integers(256, size=(3, 5 * GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
            writer.add_tensor(kind.name, stored[kind.name], raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    tensors, data = read_header(path).tensors, path.read_bytes()
    assert tensors == placed(path)
    assert len(tensors) >= 30
    for name, tensor in tensors.items():
        assert data[tensor.offset : tensor.offset + tensor.size] == stored[name].tobytes()


def test_a_newer_type_is_kept_by_its_number_and_still_shows_a_cut(tmp_path):
    start = header(rows=[row("a", (4096,), NEW), row("b", (4096,), NEW, 2048)])
    (path := tmp_path / "new.gguf").write_bytes(start + bytes(4096))
    assert read_header(path).tensors["b"] == ("type 99", (4096,), path, len(start) + 2048, None)
    path.write_bytes(start + bytes(4000))
    with pytest.raises(TokenseamError, match="bytes are missing"):
        read_header(path)


def test_an_empty_tensor_overlaps_nothing(tmp_path):
    (path := tmp_path / "a.gguf").write_bytes(header(rows=[row("a"), row("empty", (0, 3))]) + bytes(32))
    assert [tensor.size for tensor in read_header(path).tensors.values()] == [32, 0]


@pytest.mark.parametrize("endianess", GGUFEndian)
def test_a_file_cut_inside_its_weights_is_refused(tmp_path, endianess):
    tensors = {name: np.ones((rows, 64), np.float16) for name, rows in (("a", 90), ("b", 1), ("c", 30))}
    whole = write_gguf(tmp_path / "whole.gguf", {}, tensors, endianess=endianess)
    for missing in (1, 5000):
        (cut := tmp_path / f"{missing}.gguf").write_bytes(whole.read_bytes()[:-missing])
        with pytest.raises(TokenseamError, match=f"at least {missing:,} bytes are missing"):
            read_header(cut)


FAULTS = {
    "over 65,536 tensors": header(counts=(2**40, 0)),
    "over 65,536 entries": header(counts=(0, 2**16 + 1)),
    "the key 'a' twice": header([entry("a", UINT32, "I", 1)] * 2),
    "unknown type 13": header([entry("a", 13, "")]),
    "over 134,217,728 bytes": header([entry("a", STRING, "Q", 2**27)]),
    "over 8,388,608 items": header([entry("a", ARRAY, "IQ", UINT8, 2**23)]),
    "over 65,536 lists": header([entry("a", ARRAY, "IQ", ARRAY, 2**20)]),
    "over 8 deep": header([entry("a", ARRAY, "IQ" * 2000, *[ARRAY, 1] * 2000)]),
    "alignment of 0": header([entry("general.alignment", UINT32, "I", 0)], [row("a")]),
    "alignment of 24": header([entry("general.alignment", UINT32, "I", 24)], [row("a")]),
    r"the tensor 'a\\nb' twice": header(rows=[row("a\nb"), row("a\nb", offset=32)]),
    "claims 5 dimensions": header(rows=[row("a", (1,) * 5)]),
    "more values than a file can hold": header(rows=[row("a", (2**40, 2**40, 0))]),
    "rows of 48, which are no whole blocks of Q8_0": header(rows=[row("a", (48, 2), Q8_0)]),
    "'b' overlaps another": header(rows=[row("a", (9,)), row("b", offset=32)]),
    "'a' is not aligned": header(rows=[row("a", offset=4)]),
    "bytes are missing": header(rows=[row("a", offset=2**63)]),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named_in_one_line(tmp_path, message):
    (path := tmp_path / "model.gguf").write_bytes(FAULTS[message])
    # In a large file, a damaged length does not run off the end.
    os.truncate(path, 2**28)
    with pytest.raises(TokenseamError, match=rf"^[^\n]*{message}[^\n]*download it again$"):
        read_header(path)


def write_shards(folder, names="abcde"):
    folder.mkdir(exist_ok=True)
    tensors = {name: np.ones(9, np.float32) for name in names}
    write_gguf(folder / "m.gguf", {"about": "it"}, tensors, split_max_tensors=2)
    return sorted(folder.iterdir())


def test_a_split_model_reads_as_one(tmp_path):
    paths = write_shards(tmp_path)
    found = read_gguf(find_checkpoint(tmp_path), paths[1].name)
    assert found.metadata["about"] == "it"
    assert found.tensors == {name: tensor for path in paths for name, tensor in placed(path).items()}


@pytest.mark.parametrize(
    ("names", "source", "target", "message"),
    [
        ("abcde", 2, "m-00002-of-00003.gguf", "holds shard 3 of 3, which its name does not say"),
        ("abcde", 0, "renamed.gguf", "holds shard 1 of 3, which its name does not say"),
        ("abcd", 1, "m-00002-of-00003.gguf", "holds shard 2 of 2"),
        ("cdabe", 1, "m-00002-of-00003.gguf", "does not belong with the shards before it"),
        ("abcdef", 2, "m-00003-of-00003.gguf", "hold 6 tensors, and not 5"),
    ],
)
def test_shards_that_do_not_belong_together_are_refused(tmp_path, names, source, target, message):
    write_shards(tmp_path / "ours")
    write_shards(tmp_path / "other", names)[source].replace(tmp_path / "ours" / target)
    with pytest.raises(TokenseamError, match=message):
        read_gguf(find_checkpoint(tmp_path / "ours"), target)


def test_a_header_is_fetched_in_growing_pieces_up_to_a_limit(tmp_path, monkeypatch):
    whole = write_gguf(tmp_path / "model.gguf", {"texts": ["word"] * 20}).read_bytes()
    monkeypatch.setattr("tokenseam.checkpoint.gguf_header._FIRST_FETCH", 8)
    remote = BytesIO(whole + bytes(10_000))
    assert (fetch_header(remote.read, "a"), remote.tell() < 2 * len(whole)) == (whole, True)
    with pytest.raises(TokenseamError, match="a is not a whole GGUF file"):
        fetch_header(BytesIO(whole[:-1]).read, "a")
    monkeypatch.setattr("tokenseam.checkpoint.gguf_parser.MAX_HEADER_BYTES", 64)
    remote.seek(0)
    with pytest.raises(TokenseamError, match="over 64 bytes"):
        fetch_header(remote.read, "a")
    assert remote.tell() <= 64


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the cap on memory")
def test_damaged_files_are_read_or_refused_within_a_cap_on_memory_and_time(tmp_path):
    metadata = {"text": "写", "count": 7, "texts": ["a", "", "bc"], "shares": [1.5, -2.0], "nested": [[1, 2], [3]]}
    tensors = {"a": np.ones((2, 32), np.float32), "b": np.ones(5, np.float16), "c": np.ones((2, 2, 2), np.int8)}
    for endianess in GGUFEndian:
        write_gguf(tmp_path / f"{endianess.name}.gguf", metadata, tensors, endianess=endianess)
    write_gguf(tmp_path / "m.gguf", metadata, tensors, split_max_tensors=2)
    command = [sys.executable, Path(__file__).with_name("gguf_fuzzer.py"), tmp_path, "1500"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    read, refused = map(int, done.stdout.split())
    assert (read + refused, read > 150, refused > 500) == (1500, True, True)
