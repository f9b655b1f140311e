"""Single safetensors files, against the package's own writer and its default reader."""

import json
import os
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from mxtensor._checkpoint.files import containers
from mxtensor._checkpoint.source import open_checkpoint


def raw(tensor):
    return tensor.reshape(-1).view(torch.uint8).tolist()


def test_every_dtype_is_read_whole_and_in_pieces(tmp_path):
    torch.manual_seed(0)
    tensors = {
        code: torch.randint(2 if code == "BOOL" else 256, (5, 3 * dtype.itemsize), dtype=torch.uint8).view(dtype)
        for code, dtype in containers.DTYPES.items()
    }
    path = tmp_path / "all.safetensors"
    save_file(tensors | {"empty": torch.ones(0, 3), "scalar": torch.tensor(2.5)}, path, {"note": "é"})
    with torch.device("meta"):
        entries, metadata = containers.read_weights(path)
        found = {name: entry.read() for name, entry in entries.items()}
    assert metadata == {"note": "é"}
    for name, expected in load_file(path).items():
        assert (found[name].shape, found[name].dtype, found[name].device) == (
            expected.shape,
            expected.dtype,
            expected.device,
        )
        assert raw(found[name]) == raw(expected)
    runs = [slice(0, 2), slice(2, 9)]
    for name, expected in tensors.items():
        assert [raw(piece) for piece in entries[name].pieces(runs)] == [raw(expected[run]) for run in runs]


def test_a_piece_is_read_without_the_rest_and_a_shortened_file_is_named(tmp_path):
    path = tmp_path / "cut.safetensors"
    save_file({"w": torch.arange(12.0).view(4, 3)}, path)
    entry = containers.read_weights(path).entries["w"]
    os.truncate(path, path.stat().st_size - 1)
    pieces = entry.pieces([slice(0, 1), slice(1, 4)])
    assert next(pieces).tolist() == [[0, 1, 2]]
    for read in (entry.read, pieces.__next__):
        with pytest.raises(ValueError, match=r"cut\.safetensors (is truncated|became shorter)"):
            read()


@pytest.mark.parametrize(("code", "shape", "size"), [("F4", [2, 3], 3), ("F6_E2M3", [4], 3), ("U8", [0, 2**63], 0)])
def test_a_tensor_that_torch_cannot_hold_is_named(code, shape, size, tmp_path):
    header = json.dumps({"w": {"dtype": code, "shape": shape, "data_offsets": [0, size]}}).encode()
    (tmp_path / "odd.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(size))
    with pytest.raises(ValueError, match=f"w in .* is {code} of shape"):
        containers.read_weights(tmp_path / "odd.safetensors")


@pytest.mark.skipif(sys.platform != "linux", reason="it counts open files in /proc")
def test_many_shards_keep_few_files_open(tmp_path):
    shard_of = {f"t{index}": f"{index}.safetensors" for index in range(3 * containers.MAX_OPEN_FILES)}
    for index, (name, shard) in enumerate(shard_of.items()):
        save_file({name: torch.tensor([index])}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    before = len(os.listdir("/proc/self/fd"))
    checkpoint = open_checkpoint(tmp_path)
    assert [int(entry.read()) for entry in checkpoint.entries.values()] == list(range(len(shard_of)))
    assert len(os.listdir("/proc/self/fd")) <= before + containers.MAX_OPEN_FILES
