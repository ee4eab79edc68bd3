"""A kernel's cache key: its spec, its source, the architecture, the machine type and the compiler."""

import ast
import dataclasses
import functools
import hashlib
import json
import re
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from jax_kernels.runtime.errors import KernelError
from jax_kernels.runtime.launch import Spec
from jax_kernels.runtime.target import THIS_MACHINE

# The version of the way in which compile/object_file.py builds an object file.
BUILD_RECIPE_VERSION = 2

# Only the import statements are parsed: parsing whole files would cost more than all the rest of a cache hit.
_IMPORT = re.compile(r"^[ \t]*(from[ \t]+[\w.]+[ \t]+import[ \t]*\([^)]*\)|(?:from|import)[ \t](?:\\\n|.)*)", re.M)


def locate(module: str) -> Path | None:
    """The source file of a module, found without running it or its parents."""
    search_path, module_spec = None, None
    parts = module.split(".")
    for depth in range(1, len(parts) + 1):
        name = ".".join(parts[:depth])
        if depth > 1 and not search_path:
            return None
        module_spec = getattr(sys.modules.get(name), "__spec__", None)
        finders = iter(sys.meta_path)
        while not module_spec and (finder := next(finders, None)):
            module_spec = finder.find_spec(name, search_path)
        search_path = list(module_spec.submodule_search_locations or ()) if module_spec else None
    origin = module_spec.origin if module_spec else None
    return Path(origin) if origin and origin.endswith(".py") else None


def _imports(source: str, package: str) -> Iterator[str]:
    """Every name that `source` imports and that may be a module."""
    for match in _IMPORT.finditer(source):
        try:
            statements = ast.parse(match[1]).body
        except SyntaxError:  # a line of prose that starts with "from"
            continue
        for statement in statements:
            if isinstance(statement, ast.Import):
                yield from (alias.name for alias in statement.names)
            elif isinstance(statement, ast.ImportFrom):
                parent = package.rsplit(".", statement.level - 1)[0] if statement.level else None
                base = ".".join(filter(None, (parent, statement.module)))
                yield base
                yield from (f"{base}.{alias.name}" for alias in statement.names)


@functools.cache
def _is_third_party(package: str) -> bool:
    if package in sys.stdlib_module_names or package in ("cutlass", "cuda"):
        return True
    file = locate(package)
    return bool(file and (file.is_relative_to(sysconfig.get_path("purelib")) or "site-packages" in file.parts))


def read_source_digest(module: str) -> str:
    """A digest of a module and all it imports, from its own package or from code that is not installed."""
    if not locate(module):
        raise KernelError(f"the source of module {module!r} was not found; a kernel must be in an importable file")
    own_package = module.partition(".")[0]
    sources: dict[str, str] = {}
    pending, seen = [module], {module}
    while pending:
        name = pending.pop()
        package = name.partition(".")[0]
        if package not in (own_package, "jax_kernels") and _is_third_party(package):
            continue
        if file := locate(name):
            sources[name] = file.read_text(encoding="utf-8", errors="surrogateescape")
            parent = name if file.name == "__init__.py" else name.rpartition(".")[0]
            new_names = set(filter(None, _imports(sources[name], parent))) - seen
            seen |= new_names
            pending += new_names
    return hashlib.sha256(json.dumps(sources, sort_keys=True).encode()).hexdigest()


# A process imports a module only once, so it also reads the module's digest only once.
source_digest = functools.cache(read_source_digest)


@functools.cache
def package_digest() -> str:
    """A digest of all of this package's Python source, which decides both which kernels are launched and their code."""
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()


def kernel_key(spec: Spec, arch: str, compiler: str, machine: str = THIS_MACHINE) -> str:
    fields = [BUILD_RECIPE_VERSION, dataclasses.asdict(spec), source_digest(spec.module), arch, compiler, machine]
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
