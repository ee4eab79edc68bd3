"""A cache entry's file format: a magic number, a format version, a checksum, a JSON header and the object file."""

import dataclasses
import functools
import hashlib
import json
import struct
from typing import BinaryIO

from jax_kernels.runtime.launch import Spec

FORMAT = 1
_MAGIC = b"JAXKRNL\0"
_PREFIX = struct.Struct("<8sI32s")  # magic, format, SHA-256 of all that follows
_ELF_MACHINES = {b">\0": "x86_64", b"\xb7\0": "aarch64"}


@dataclasses.dataclass(frozen=True)
class Entry:
    """A compiled kernel, whose object file is `code`, with what it was compiled from and for."""

    key: str
    spec: Spec
    arch: str
    compiler: str
    code: bytes = dataclasses.field(repr=False)
    runtime: str = ""  # the fingerprint of the compiler's runtime library, unless the kernel was cross-compiled

    @property
    def machine(self) -> str:
        """The machine type in the object file's ELF header."""
        return _ELF_MACHINES.get(self.code[18:20], "unknown")

    @functools.cached_property
    def digest(self) -> str:
        """The SHA-256 of the object file, by which the extension identifies loaded code."""
        return hashlib.sha256(self.code).hexdigest()

    def to_bytes(self) -> bytes:
        header = dataclasses.asdict(self)
        del header["code"]
        body = json.dumps(header).encode() + b"\n" + self.code
        return _PREFIX.pack(_MAGIC, FORMAT, hashlib.sha256(body).digest()) + body

    @classmethod
    def from_bytes(cls, content: bytes) -> "Entry":
        """Parses an entry. Raises ValueError, which says what is wrong, unless it is complete and undamaged."""
        if len(content) < _PREFIX.size or not content.startswith(_MAGIC):
            raise ValueError("it is empty, cut short or not an entry")
        _, version, checksum = _PREFIX.unpack_from(content)
        if version != FORMAT:
            raise ValueError(f"it has format {version}, and this release reads format {FORMAT}")
        body = content[_PREFIX.size :]
        if hashlib.sha256(body).digest() != checksum:
            raise ValueError("its checksum is wrong")
        line, _, code = body.partition(b"\n")
        header = json.loads(line)
        return cls(**header | {"spec": Spec.from_json(header["spec"]), "code": code})


def compiler_of(file: BinaryIO) -> str:
    """Reads the compiler's version from an entry's header, without verifying the checksum.

    Raises ValueError, KeyError or TypeError if the header is damaged.
    """
    file.seek(_PREFIX.size)
    return str(json.loads(file.readline())["compiler"])
