"""Single instructions. Shared addresses are Uint32, and global ones Int64.

This file has those that are not particular to an architecture. sm80.py and sm90.py have those that each one brought.
"""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Float64, Int32, Int64, Uint32, Uint64, cute
from cutlass._mlir.dialects import llvm
from cutlass.cutlass_dsl import CuTeDSL

from jax_kernels.runtime.launch import Named, unflatten

_REGISTERS = {Boolean: "b", Int32: "r", Uint32: "r", Int64: "l", Uint64: "l", Float32: "f", Float64: "d"}
_ALL_LANES = "0xffffffff"
# PTX's name for each dtype that the tensor cores multiply.
TYPES = {"float32": "tf32", "bfloat16": "bf16", "float16": "f16", "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}


def asm(text: str, results: list[Any], *operands: Any, pure: bool = False, tied: int = 0) -> list[Any]:
    """Inline PTX. Results are numbered from $0, then operands; the first `tied` operands preset the results."""
    values = [Uint32(operand) if isinstance(operand, int) else operand for operand in operands]
    constraints = [f"={_REGISTERS[kind]}" for kind in results]
    constraints += [str(i) if i < tied else _REGISTERS[value.dtype] for i, value in enumerate(values)]
    types = [kind.mlir_type for kind in results]
    packed = llvm.inline_asm(
        llvm.StructType.get_literal(types) if len(types) > 1 else next(iter(types), None),
        [value.ir_value() for value in values],
        text,
        ",".join(constraints if pure else [*constraints, "~{memory}"]),
        has_side_effects=not pure,
    )
    if len(results) > 1:
        return [kind(llvm.extractvalue(kind.mlir_type, packed, [i])) for i, kind in enumerate(results)]
    return [kind(packed) for kind in results]


def compute(text: str, result: Any, *operands: Any) -> Any:
    return asm(text, [result], *operands, pure=True)[0]


def opaque(values: list[Any]) -> list[Any]:
    """Gives the same values, which the compiler can neither use before this point nor compute after it."""
    return asm("", [x.dtype for x in values], *values, tied=len(values))


def registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def is_hopper_or_later() -> bool:
    """Of the architecture that is being compiled for."""
    return bool(CuTeDSL._get_dsl().get_arch_enum().major >= 9)


def name_kernel(kernel: Any, name: str) -> None:
    """Gives a `cute.kernel` the name that profiles show."""
    kernel.set_name_prefix(name, remove_cutlass_symbol=True, keep_mangled_name=False)


def named(kind: type[Named], arguments: Sequence[Any]) -> Named:
    """On the host: a launch's arguments as the named tuple that its plan filled in, with pointers as addresses."""
    return unflatten(kind, [Int64(x.toint()) if hasattr(x, "toint") else x for x in arguments])


def thread() -> Uint32:
    return Uint32(cute.arch.thread_idx()[0])


def lane() -> Uint32:
    return thread() & 31


def warp() -> Uint32:
    return Uint32(cute.arch.make_warp_uniform(Int32(thread() >> 5)))


def block() -> Uint32:
    return Uint32(cute.arch.block_idx()[0])


def blocks() -> Uint32:
    return Uint32(cute.arch.grid_dim()[0])


def shared_base() -> Uint32:
    return Uint32(cute.arch.get_dyn_smem(cutlass.Uint8, 1024).toint())


def select(condition: Boolean, yes: Any, no: Any) -> Any:
    kind = no.dtype if isinstance(yes, int | float) else yes.dtype
    return kind(cutlass.select_(condition, kind(yes), kind(no)))


def larger(a: Any, b: Any) -> Any:
    return select(a > b, a, b)


def smaller(a: Any, b: Any) -> Any:
    return select(a < b, a, b)


def ceil_div(a: Uint32, b: int) -> Uint32:
    return (a + (b - 1)) // b


def float_maximum(a: Float32, b: Float32) -> Float32:
    """It passes over NaN, and takes +0 before -0."""
    return compute("max.f32 $0, $1, $2;", Float32, a, b)


def fma(a: Any, b: Any, c: Any) -> Any:
    return compute(f"fma.rn.f{a.dtype.width} $0, $1, $2, $3;", a.dtype, a, b, c)


def reinterpreted(value: Any, kind: Any) -> Any:
    return compute(f"mov.b{kind.width} $0, $1;", kind, value)


def packed(dtype: str, values: list[Float32]) -> list[Uint32]:
    """Rounds values to bfloat16 or float16, two to a word."""
    convert = f"cvt.rn.{TYPES[dtype]}x2.f32 $0, $2, $1;"
    return [compute(convert, Uint32, *values[i : i + 2]) for i in range(0, len(values), 2)]


def unpacked(dtype: str, words: list[Uint32]) -> list[Float32]:
    """The two bfloat16 or float16 of each word."""
    if dtype == "bfloat16":
        return [reinterpreted(x, Float32) for word in words for x in (word << 16, word >> 16 << 16)]
    convert = "{ .reg .b16 l, h; mov.b32 {l, h}, $2; cvt.f32.f16 $0, l; cvt.f32.f16 $1, h; }"
    return [x for word in words for x in asm(convert, [Float32, Float32], word, pure=True)]


def widened(dtype: str, words: list[Uint32]) -> list[Float32]:
    """The numbers in words of float32, bfloat16 or float16."""
    return [reinterpreted(word, Float32) for word in words] if dtype == "float32" else unpacked(dtype, words)


def key_of(x: Float32) -> Uint32:
    """It is larger the better x ranks in `top_k`."""
    bits = reinterpreted(x, Int32)
    return Uint32(bits) ^ (Uint32(bits >> 31) | Uint32(1 << 31))


def exp2(x: Float32) -> Float32:
    return compute("ex2.approx.ftz.f32 $0, $1;", Float32, x)


def bit_length(value: Uint32 | Uint64) -> Uint32:
    return value.dtype.width - compute(f"clz.b{value.dtype.width} $0, $1;", Uint32, value)


def _shuffle(mode: str, clamp: int, value: Any, source: Any) -> Any:
    if value.dtype.width == 64:
        halves = asm("mov.b64 {$0, $1}, $2;", [Uint32, Uint32], value, pure=True)
        return compute("mov.b64 $0, {$1, $2};", value.dtype, *(_shuffle(mode, clamp, h, source) for h in halves))
    return asm(f"shfl.sync.{mode}.b32 $0, $1, $2, {clamp}, {_ALL_LANES};", [value.dtype], value, source)[0]


def shuffle_xor(value: Any, mask: int) -> Any:
    return _shuffle("bfly", 31, value, mask)


def shuffle_from(value: Any, source: Any) -> Any:
    return _shuffle("idx", 31, value, source)


def warp_reduce(operation: str, value: Uint32) -> Uint32:
    """`operation` is "add", "min" or "max"."""
    return asm(f"redux.sync.{operation}.u32 $0, $1, {_ALL_LANES};", [Uint32], value)[0]


def warp_prefix_sum(value: Uint32) -> Uint32:
    """The sum over this lane and those before it."""
    for distance in (1, 2, 4, 8, 16):
        step = f"shfl.sync.up.b32 t|p, $0, {distance}, 0, {_ALL_LANES}; @p add.u32 $0, $0, t;"
        (value,) = asm("{ .reg .pred p; .reg .b32 t; " + step + " }", [Uint32], value, tied=1)
    return value


def warp_any(condition: Boolean) -> Boolean:
    return asm(f"vote.sync.any.pred $0, $1, {_ALL_LANES};", [Boolean], condition)[0]


def ballot(condition: Boolean) -> Uint32:
    return asm(f"vote.sync.ballot.b32 $0, $1, {_ALL_LANES};", [Uint32], condition)[0]


def lanes_with(value: Uint32) -> Uint32:
    """A mask of the lanes that have the same value."""
    return asm(f"match.any.sync.b32 $0, $1, {_ALL_LANES};", [Uint32], value)[0]


def earlier_lanes() -> Uint32:
    return (Uint32(1) << lane()) - 1


def count_bits(word: Uint32) -> Uint32:
    return compute("popc.b32 $0, $1;", Uint32, word)


def sync_warp() -> None:
    asm(f"bar.warp.sync {_ALL_LANES};", [])


def sync_block() -> None:
    asm("bar.sync 0;", [])


def sync_block_any(condition: Boolean) -> Boolean:
    return asm("bar.red.or.pred $0, 0, $1;", [Boolean], condition)[0]


def sync_some_any(barrier: Uint32, threads: int, condition: Boolean) -> Boolean:
    """The same for `threads` threads in whole warps, at one of the barriers from 1 to 15."""
    return asm(f"bar.red.or.pred $0, $1, {threads}, $2;", [Boolean], barrier, condition)[0]


def load(
    space: str, address: Any, kind: Any = Uint32, *, bits: int = 0, when: Boolean | None = None, otherwise: Any = 0
) -> Any:
    """A load, zero-extended from `bits` if that is given. It gives `otherwise` where `when` is false."""
    opcode = f"ld.{space}.{f'u{bits}' if bits else f'b{kind.width}'}"
    if when is None:
        return asm(f"{opcode} $0, [$1];", [kind], address)[0]
    return asm(f"@$3 {opcode} $0, [$2];", [kind], kind(otherwise), address, when, tied=1)[0]


def load_vector(
    space: str, address: Any, kind: Any = Uint32, *, words: int = 4, when: Boolean | None = None
) -> list[Any]:
    """It gives zeros where `when` is false."""
    opcode, kinds = f"ld.{space}.v{words}.b32 {registers(0, words)}", [kind] * words
    if when is None:
        return asm(f"{opcode}, [${words}];", kinds, address)
    return asm(f"@${2 * words + 1} {opcode}, [${2 * words}];", kinds, *[kind(0)] * words, address, when, tied=words)


def guarded(text: str, when: Boolean | None, *operands: Any) -> None:
    """An instruction with no result, skipped where `when` is false."""
    if when is None:
        asm(text, [], *operands)
    else:
        asm(f"@${len(operands)} {text}", [], *operands, when)


def store(space: str, address: Any, value: Any, *, bits: int = 0, when: Boolean | None = None) -> None:
    guarded(f"st.{space}.b{bits or value.dtype.width} [$0], $1;", when, address, value)


def store_vector(space: str, address: Any, words: list[Any], *, when: Boolean | None = None) -> None:
    if len(words) == 1:
        store(space, address, words[0], when=when)
    else:
        guarded(f"st.{space}.v{len(words)}.b32 [$0], {registers(1, len(words))};", when, address, *words)


def fetch_add(address: Uint32 | Int64, amount: Any, when: Boolean) -> Uint32:
    space = "global" if address.dtype is Int64 else "shared"
    return asm(f"@$4 atom.{space}.add.u32 $0, [$2], $3;", [Uint32], Uint32(0), address, amount, when, tied=1)[0]


def increment(address: Uint32, when: Boolean) -> None:
    guarded("red.shared.add.u32 [$0], 1;", when, address)
