"""Single files: safetensors, PyTorch archives and JSON.

The safetensors package checks a header and reads whole tensors, with `pread`: a mapped file counts as resident, and
kills the process if another program shortens it. `Extent` does what its version 0.8 cannot: read part of a tensor
without holding all of it, read F4 and empty tensors, and read PyTorch's archives. The writer is ours because the
package's needs every tensor of a file in memory at once.
"""

import ctypes
import json
import os
import pickle
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mxtensor import _compat
from mxtensor._checkpoint.entries import Entry, Form

MAX_HEADER_BYTES = 100_000_000  # The safetensors package's own limit.
MAX_JSON_BYTES = 500_000_000
MAX_TENSORS = 5_000_000
MAX_OPEN_FILES = 32
LEGACY_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")

DTYPES = {
    "BOOL": torch.bool,
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F4": torch.float4_e2m1fn_x2,  # The header counts elements, and torch counts pairs.
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
}
DTYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}


class Contents(NamedTuple):
    entries: dict[str, Entry]
    metadata: dict[str, str]


@dataclass(frozen=True, slots=True)
class Extent:
    """Where a contiguous tensor lies in a file."""

    path: Path
    offset: int
    form: Form
    read_whole: Callable[[], Tensor] | None = None

    def read(self) -> Tensor:
        return self.read_whole() if self.read_whole else self._fill(self.form.blank(), self.offset)

    def read_pieces(self, runs: Sequence[slice]) -> Iterator[Tensor]:
        """They share one buffer."""
        spans = [range(*rows.indices(self.form.shape[0])) for rows in runs]
        buffer = self.form._replace(shape=(max(map(len, spans), default=0), *self.form.shape[1:])).blank()
        row_bytes = self.form._replace(shape=self.form.shape[1:]).nbytes
        for span in spans:
            yield self._fill(buffer[: len(span)], self.offset + span.start * row_bytes)

    def _fill(self, tensor: Tensor, offset: int) -> Tensor:
        with self.path.open("rb") as file:
            file.seek(offset)
            if file.readinto(_memory(tensor)) != tensor.nbytes:
                raise ValueError(f"{self.path} became shorter while it was read; let the download finish, and rerun")
        return tensor

    def entry(self, name: str) -> Entry:
        return Entry(self.form, self.read, (name,), self.read_pieces)


def _memory(tensor: Tensor) -> Any:
    """A contiguous CPU tensor's bytes, valid while it lives. NumPy is optional, and lacks these dtypes."""
    return (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()) if tensor.nbytes else bytearray()


def _first_bytes(path: Path) -> bytes:
    if path.is_symlink() and not path.exists():
        raise FileNotFoundError(f"{path} is a link to a file that is missing; download it again")
    with path.open("rb") as file:
        return file.read(64)


def is_lfs_pointer(path: Path) -> bool:
    return _first_bytes(path).startswith(b"version https://git-lfs")


def check_not_a_pointer(path: Path) -> None:
    if is_lfs_pointer(path):
        raise ValueError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository")


def read_json(path: Path, limit: int = MAX_JSON_BYTES) -> dict[str, Any]:
    """A JSON object in any Unicode encoding, with or without a byte order mark."""
    check_not_a_pointer(path)
    if path.stat().st_size > limit:
        raise ValueError(f"{path} is larger than the limit of {limit:,} bytes for such a file; download it again")
    return parse_json(path.read_bytes(), str(path))


def parse_json(text: str | bytes, origin: str) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{origin} is not valid JSON ({error}); repair it, or download it again") from None
    if not isinstance(content, dict):
        raise ValueError(f"{origin} must hold a JSON object, not a {type(content).__name__}")
    return content


def opener() -> Callable[[Path], Any]:
    """Opens safetensors files. It keeps the last few, since opening parses a header and there may be thousands."""
    return lru_cache(MAX_OPEN_FILES)(partial(safe_open, framework="pt", backend="pread"))


def read_weights(path: Path, opened: Callable[[Path], Any] | None = None) -> Contents:
    """Lists a file's tensors. What kind of file it is comes from its first bytes."""
    check_not_a_pointer(path)
    start = _first_bytes(path)
    if start.startswith(b"GGUF"):
        raise ValueError(f"{path} is a GGUF file; read its tensors with mxtensor.integrations.gguf.read_tensors")
    if start[8:9] != b"{" and start.startswith((b"PK", b"\x80")):
        return Contents(_read_archive(path), {})
    return _read_safetensors(path, start, opened or opener())


def _read_safetensors(path: Path, start: bytes, opened: Callable[[Path], Any]) -> Contents:
    length = int.from_bytes(start[:8], "little")
    if len(start) > 8 and start[8:9] != b"{":
        raise ValueError(f"{path} is neither a safetensors file nor a PyTorch one; download it again")
    if length > MAX_HEADER_BYTES:
        raise ValueError(f"{path} claims a header of {length:,} bytes, over the limit of {MAX_HEADER_BYTES:,}")

    def read(name: str) -> Tensor:
        with _naming_damage(path):
            return opened(path).get_tensor(name)

    with _naming_damage(path):
        file = opened(path)
    entries = {}
    offset = 8 + length
    for name in file.offset_keys():  # The package has checked that they follow each other with no gap.
        form = _form(path, name, file.get_slice(name))
        is_readable = form.values and form.dtype != DTYPES["F4"]
        entries[name] = Extent(path, offset, form, partial(read, name) if is_readable else None).entry(name)
        offset += form.nbytes
    return Contents(entries, file.metadata() or {})


@contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged ({error}); download it again") from None


def _form(path: Path, name: str, listed: Any) -> Form:
    code = listed.get_dtype()
    shape = listed.get_shape()
    if code not in DTYPES or (code == "F4" and shape[-1] % 2) or max(shape, default=0) >= 2**63:
        raise ValueError(f"{name} in {path} is {code} of shape {tuple(shape)}, which torch cannot hold")
    return Form((*shape[:-1], shape[-1] // 2) if code == "F4" else tuple(shape), DTYPES[code])


def _read_archive(path: Path) -> dict[str, Entry]:
    """A `torch.save` file. Loading it onto the meta device tells where each storage lies, and reads none."""
    if not _is_plain_zip(path):
        return {name: _held(name, tensor) for name, tensor in _unpickle(path, map_location="cpu").items()}
    entries, mapped, size = {}, None, path.stat().st_size
    for name, tensor in _unpickle(path, map_location="meta").items():
        plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        offset = _compat.checkpoint_offset(tensor) if plain else None
        if offset is not None and offset + tensor.untyped_storage().nbytes() <= size:
            entries[name] = _strided(name, path, offset + tensor.storage_offset() * tensor.element_size(), tensor)
        else:
            mapped = mapped or _unpickle(path, map_location="cpu", mmap=True)
            entries[name] = _held(name, mapped[name])
    return entries


def _strided(name: str, path: Path, offset: int, like: Tensor) -> Entry:
    if like.is_contiguous():
        return Extent(path, offset, Form.of(like)).entry(name)
    span = 1 + sum((size - 1) * stride for size, stride in zip(like.shape, like.stride(), strict=True))
    extent = Extent(path, offset, Form((span,), like.dtype))
    return Entry(Form.of(like), lambda: extent.read().as_strided(like.shape, like.stride()).contiguous(), (name,))


def _is_plain_zip(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return all(member.compress_type == zipfile.ZIP_STORED for member in archive.infolist())


def _held(name: str, tensor: Tensor) -> Entry:
    return Entry(Form.of(tensor), lambda: tensor.detach().clone(), (name,))


def _unpickle(path: Path, **options: Any) -> dict[str, Tensor]:
    try:
        content = torch.load(path, weights_only=True, **options)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, IndexError) as error:
        if "GLOBAL" in str(error):
            fault = "holds Python objects, and loading them could run code; save only its state_dict"
        elif "not in the zipfile format" in str(error) and LEGACY_MAGIC in _first_bytes(path):
            fault = (
                f"is in PyTorch's format from before 1.6, which torch {torch.__version__} cannot open safely; "
                "load it under torch 2.13 or earlier and save it again"
            )
        else:
            fault = "is truncated or damaged; download it again"
        raise ValueError(f"{path} {fault}") from error
    if isinstance(content, dict):  # Training loops keep the weights beside the optimizer.
        content = next((content[key] for key in ("state_dict", "model") if isinstance(content.get(key), dict)), content)
    if not isinstance(content, dict) or not all(isinstance(k, str) and torch.is_tensor(v) for k, v in content.items()):
        raise ValueError(f"{path} is not a state_dict: it must map names to tensors")
    return content


def safetensors_header(forms: Mapping[str, Form], metadata: Mapping[str, str]) -> tuple[bytes, dict[str, int]]:
    """The start of a file, and each tensor's offset in it. Wider dtypes come first, which aligns them all."""
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    position = 0
    for name, form in sorted(forms.items(), key=lambda item: -item[1].dtype.itemsize):
        if form.dtype not in DTYPE_CODES:
            raise ValueError(f"safetensors cannot hold {name}, whose dtype is {form.dtype}; convert it first")
        code = DTYPE_CODES[form.dtype]
        shape = (*form.shape[:-1], form.shape[-1] * 2) if code == "F4" else form.shape
        header[name] = {"dtype": code, "shape": shape, "data_offsets": (position, position + form.nbytes)}
        position += form.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    offsets = {name: 8 + len(text) + header[name]["data_offsets"][0] for name in forms}
    return len(text).to_bytes(8, "little") + text, offsets


def write_safetensors(
    path: Path, forms: Mapping[str, Form], metadata: Mapping[str, str], tensors: Iterable[tuple[str, Tensor]]
) -> None:
    """Writes tensors as they arrive, in any order, and keeps none."""
    header, offsets = safetensors_header(forms, metadata)
    with path.open("wb") as file:
        file.write(header)
        for name, tensor in tensors:
            assert Form.of(tensor) == forms[name], name
            tensor = tensor.resolve_conj().resolve_neg().contiguous()
            file.seek(offsets.pop(name))
            file.write(_memory(tensor))
            del tensor  # Free it before the next one is made.
        assert not offsets, offsets
        file.flush()
        os.fsync(file.fileno())
