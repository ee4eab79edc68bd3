"""Wrappers for single PTX instructions. Addresses in shared memory are Uint32, and those in global memory are Int64.

This file has the instructions that all supported architectures share. sm80.py and sm90.py have those that Ampere and
Hopper introduced. A parameter `when` is the instruction's predicate, and `space` is its state space with any
qualifiers, such as "shared" or "global.nc". A word is 32 bits. All 32 lanes must execute a shuffle, a vote or a warp
reduction together.
"""

from collections.abc import Callable, Sequence
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Float64, Int32, Int64, Uint32, Uint64, cute
from cutlass._mlir.dialects import llvm

from jax_kernels.runtime.architectures import written_for
from jax_kernels.runtime.launch import Named, unflatten

_REGISTER_CONSTRAINTS = {Boolean: "b", Int32: "r", Uint32: "r", Int64: "l", Uint64: "l", Float32: "f", Float64: "d"}
_ALL_LANES = "0xffffffff"
# PTX's name for each dtype that the tensor cores multiply.
TYPES = {"float32": "tf32", "bfloat16": "bf16", "float16": "f16", "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}


def asm(text: str, results: list[Any], *operands: Any, pure: bool = False, tied: int = 0) -> list[Any]:
    """Emits inline PTX, and gives its results, whose types are listed in `results`.

    In `text`, the results are numbered from $0, and the operands after them. The first `tied` operands are the initial
    values of the first results, and share their registers. `pure` declares that the code has no side effects and does
    not access memory, so that the compiler may move or remove it.
    """
    values = [Uint32(operand) if isinstance(operand, int) else operand for operand in operands]
    constraints = [f"={_REGISTER_CONSTRAINTS[value_type]}" for value_type in results]
    constraints += [str(i) if i < tied else _REGISTER_CONSTRAINTS[value.dtype] for i, value in enumerate(values)]
    types = [value_type.mlir_type for value_type in results]
    returned = llvm.inline_asm(
        llvm.StructType.get_literal(types) if len(types) > 1 else next(iter(types), None),
        [value.ir_value() for value in values],
        text,
        ",".join(constraints if pure else [*constraints, "~{memory}"]),
        has_side_effects=not pure,
    )
    if len(results) > 1:
        return [
            value_type(llvm.extractvalue(value_type.mlir_type, returned, [i])) for i, value_type in enumerate(results)
        ]
    return [value_type(returned) for value_type in results]


def compute(text: str, result: Any, *operands: Any) -> Any:
    """Emits pure inline PTX that has one result, $0, of the type `result`."""
    return asm(text, [result], *operands, pure=True)[0]


def opaque(values: list[Any]) -> list[Any]:
    """Gives the same values, which the compiler can neither use before this point nor compute after it."""
    return asm("", [x.dtype for x in values], *values, tied=len(values))


def registers(first: int, count: int) -> str:
    """Formats a vector operand for `asm`: `registers(2, 3)` is "{$2, $3, $4}"."""
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def is_hopper_or_later() -> bool:
    """Says whether the architecture that the kernel is written for is Hopper or a later one."""
    return written_for.get().capability >= 90


def has_fp8() -> bool:
    """Says whether the architecture that the kernel is written for converts and multiplies fp8."""
    return written_for.get().has_fp8


def name_kernel(kernel: Any, name: str) -> None:
    """Gives a `cute.kernel` the name that profiles show."""
    kernel.set_name_prefix(name, remove_cutlass_symbol=True, keep_mangled_name=False)


def named_arguments(tuple_type: type[Named], arguments: Sequence[Any]) -> Named:
    """Packs a launch's flat arguments, on the host, into the named tuple that declares them. Pointers become Int64."""
    return unflatten(tuple_type, [Int64(x.toint()) if hasattr(x, "toint") else x for x in arguments])


def thread() -> Uint32:
    return Uint32(cute.arch.thread_idx()[0])


def lane() -> Uint32:
    return thread() & 31


def warp() -> Uint32:
    """This warp's index in the block, as a value that the compiler knows to be uniform across the warp."""
    return Uint32(cute.arch.make_warp_uniform(Int32(thread() >> 5)))


def block() -> Uint32:
    return Uint32(cute.arch.block_idx()[0])


def blocks() -> Uint32:
    """The number of blocks in the grid."""
    return Uint32(cute.arch.grid_dim()[0])


def shared_base() -> Uint32:
    """The address of the block's dynamic shared memory, which is aligned to 1024 bytes."""
    return Uint32(cute.arch.get_dyn_smem(cutlass.Uint8, 1024).toint())


def select(condition: Boolean, if_true: Any, if_false: Any) -> Any:
    """Chooses one of two values without a branch. One of them may be a Python number, and takes the other's type."""
    value_type = if_false.dtype if isinstance(if_true, int | float) else if_true.dtype
    return value_type(cutlass.select_(condition, value_type(if_true), value_type(if_false)))


def larger(a: Any, b: Any) -> Any:
    return select(a > b, a, b)


def smaller(a: Any, b: Any) -> Any:
    return select(a < b, a, b)


def ceil_div(a: Uint32, b: int) -> Uint32:
    return (a + (b - 1)) // b


def row_address(matrix: Int64, row: Uint32 | int, pitch: Uint32) -> Int64:
    """The address of a matrix's row, in one instruction."""
    return compute("mad.wide.u32 $0, $1, $2, $3;", Int64, pitch, row, matrix)


def float_maximum(a: Float32, b: Float32) -> Float32:
    """Gives the larger of two floats. A NaN loses to any number, and +0 counts as larger than -0."""
    return compute("max.f32 $0, $1, $2;", Float32, a, b)


def float_minimum(a: Float32, b: Float32) -> Float32:
    """Gives the smaller of two floats. A NaN loses to any number."""
    return compute("min.f32 $0, $1, $2;", Float32, a, b)


def nan_maximum(a: Float32, b: Float32) -> Float32:
    """Gives the larger of two floats, or NaN if either is NaN."""
    return compute("max.NaN.f32 $0, $1, $2;", Float32, a, b)


def magnitude(x: Float32) -> Float32:
    return compute("abs.f32 $0, $1;", Float32, x)


def fma(a: Any, b: Any, c: Any) -> Any:
    return compute(f"fma.rn.f{a.dtype.width} $0, $1, $2, $3;", a.dtype, a, b, c)


def bitcast(value: Any, value_type: Any) -> Any:
    """Bitcasts a value to another type of the same width."""
    return compute(f"mov.b{value_type.width} $0, $1;", value_type, value)


def permute_bytes(low: Uint32, high: Uint32, selector: Uint32) -> Uint32:
    """Picks four of the eight bytes of two words. Each of the selector's low four nibbles is the number of one."""
    return compute("prmt.b32 $0, $1, $2, $3;", Uint32, low, high, selector)


def packed(dtype: str, values: list[Float32]) -> list[Uint32]:
    """Rounds values to bfloat16 or float16, two to a word."""
    convert = f"cvt.rn.{TYPES[dtype]}x2.f32 $0, $2, $1;"
    return [compute(convert, Uint32, *values[i : i + 2]) for i in range(0, len(values), 2)]


def unpacked(dtype: str, words: list[Uint32]) -> list[Float32]:
    """Converts the two bfloat16 or float16 values of each word to float32, with the low half first."""
    if dtype == "bfloat16":
        return [bitcast(x, Float32) for word in words for x in (word << 16, word >> 16 << 16)]
    convert = "{ .reg .b16 l, h; mov.b32 {l, h}, $2; cvt.f32.f16 $0, l; cvt.f32.f16 $1, h; }"
    return [x for word in words for x in asm(convert, [Float32, Float32], word, pure=True)]


def widened(dtype: str, words: list[Uint32]) -> list[Float32]:
    """Converts words that hold float32, bfloat16 or float16 values to a list of float32."""
    return [bitcast(word, Float32) for word in words] if dtype == "float32" else unpacked(dtype, words)


def key_of(x: Float32) -> Uint32:
    """Maps a float to an unsigned integer with the same order, in which a NaN lies beyond the infinity of its sign."""
    bits = bitcast(x, Int32)
    return Uint32(bits) ^ (Uint32(bits >> 31) | Uint32(1 << 31))


def value_of(key: Uint32) -> Float32:
    """Converts a key back to the float that `key_of` made it from."""
    return bitcast(key ^ (Uint32(Int32(~key) >> 31) | Uint32(1 << 31)), Float32)


def exp2(x: Float32) -> Float32:
    return compute("ex2.approx.ftz.f32 $0, $1;", Float32, x)


def bit_length(value: Uint32 | Uint64) -> Uint32:
    """The position of the highest set bit plus one, or 0 for zero, as with Python's `int.bit_length`."""
    return value.dtype.width - compute(f"clz.b{value.dtype.width} $0, $1;", Uint32, value)


def _shuffle(mode: str, clamp: int, value: Any, source: Any) -> Any:
    if value.dtype.width == 64:
        halves = asm("mov.b64 {$0, $1}, $2;", [Uint32, Uint32], value, pure=True)
        return compute("mov.b64 $0, {$1, $2};", value.dtype, *(_shuffle(mode, clamp, h, source) for h in halves))
    return asm(f"shfl.sync.{mode}.b32 $0, $1, $2, {clamp}, {_ALL_LANES};", [value.dtype], value, source)[0]


def shuffle_xor(value: Any, mask: int) -> Any:
    return _shuffle("bfly", 31, value, mask)


def reduce_lanes(combine: Callable[[Any, Any], Any], value: Any, lanes: int = 32) -> Any:
    """Reduces over each group of `lanes` neighbouring lanes, a power of two. Every lane gets its group's result."""
    for bit in range(lanes.bit_length() - 1):
        value = combine(value, shuffle_xor(value, 1 << bit))
    return value


def shuffle_from(value: Any, source_lane: Any) -> Any:
    return _shuffle("idx", 31, value, source_lane)


def warp_reduce(operation: str, value: Uint32) -> Uint32:
    """Reduces a value across the warp, and gives the result to every lane. `operation` is "add", "min" or "max"."""
    return asm(f"redux.sync.{operation}.u32 $0, $1, {_ALL_LANES};", [Uint32], value)[0]


def warp_prefix_sum(value: Uint32) -> Uint32:
    """Gives the inclusive prefix sum across the warp: the sum over this lane and those before it."""
    for distance in (1, 2, 4, 8, 16):
        step = f"shfl.sync.up.b32 t|p, $0, {distance}, 0, {_ALL_LANES}; @p add.u32 $0, $0, t;"
        (value,) = asm("{ .reg .pred p; .reg .b32 t; " + step + " }", [Uint32], value, tied=1)
    return value


def warp_any(condition: Boolean) -> Boolean:
    return asm(f"vote.sync.any.pred $0, $1, {_ALL_LANES};", [Boolean], condition)[0]


def ballot(condition: Boolean) -> Uint32:
    return asm(f"vote.sync.ballot.b32 $0, $1, {_ALL_LANES};", [Uint32], condition)[0]


def match_any(value: Uint32) -> Uint32:
    """Gives a bit mask of the lanes whose `value` equals this lane's."""
    return asm(f"match.any.sync.b32 $0, $1, {_ALL_LANES};", [Uint32], value)[0]


def earlier_lanes() -> Uint32:
    """Gives a bit mask of the lanes before this one."""
    return (Uint32(1) << lane()) - 1


def count_bits(word: Uint32) -> Uint32:
    return compute("popc.b32 $0, $1;", Uint32, word)


def sync_warp() -> None:
    asm(f"bar.warp.sync {_ALL_LANES};", [])


def sync_block() -> None:
    asm("bar.sync 0;", [])


def sync_block_any(condition: Boolean) -> Boolean:
    """Synchronises the block, and says whether `condition` is true in any of its threads."""
    return asm("bar.red.or.pred $0, 0, $1;", [Boolean], condition)[0]


def named_barrier_any(barrier: Uint32, threads: int, condition: Boolean) -> Boolean:
    """Synchronises `threads` threads, in whole warps, and says whether `condition` is true in any of them.

    `barrier` is the number of a named barrier, from 1 to 15.
    """
    return asm(f"bar.red.or.pred $0, $1, {threads}, $2;", [Boolean], barrier, condition)[0]


def load(
    space: str,
    address: Any,
    value_type: Any = Uint32,
    *,
    bits: int = 0,
    when: Boolean | None = None,
    otherwise: Any = 0,
) -> Any:
    """Loads one value, zero-extended from `bits` bits if that is given. Gives `otherwise` if `when` is false."""
    opcode = f"ld.{space}.{f'u{bits}' if bits else f'b{value_type.width}'}"
    if when is None:
        return asm(f"{opcode} $0, [$1];", [value_type], address)[0]
    return asm(f"@$3 {opcode} $0, [$2];", [value_type], value_type(otherwise), address, when, tied=1)[0]


def load_vector(
    space: str, address: Any, value_type: Any = Uint32, *, words: int = 4, when: Boolean | None = None
) -> list[Any]:
    """Loads `words` consecutive words with one instruction. Gives zeros if `when` is false."""
    if words == 1:
        return [load(space, address, value_type, when=when)]
    opcode, result_types = f"ld.{space}.v{words}.b32 {registers(0, words)}", [value_type] * words
    if when is None:
        return asm(f"{opcode}, [${words}];", result_types, address)
    return asm(
        f"@${2 * words + 1} {opcode}, [${2 * words}];",
        result_types,
        *[value_type(0)] * words,
        address,
        when,
        tied=words,
    )


def predicated(text: str, when: Boolean | None, *operands: Any) -> None:
    """Emits an instruction that has no result, predicated on `when` unless that is None."""
    if when is None:
        asm(text, [], *operands)
    else:
        asm(f"@${len(operands)} {text}", [], *operands, when)


def store(space: str, address: Any, value: Any, *, bits: int = 0, when: Boolean | None = None) -> None:
    """Stores one value, or only its low `bits` bits if that is given."""
    predicated(f"st.{space}.b{bits or value.dtype.width} [$0], $1;", when, address, value)


def store_vector(space: str, address: Any, words: list[Any], *, when: Boolean | None = None) -> None:
    if len(words) == 1:
        store(space, address, words[0], when=when)
    else:
        predicated(f"st.{space}.v{len(words)}.b32 [$0], {registers(1, len(words))};", when, address, *words)


def load_floats(dtype: str, array: Int64, first: Int64) -> list[Float32]:
    """Loads eight neighbouring entries of a float32, bfloat16 or float16 array in global memory, as float32."""
    offsets = [first * 4, first * 4 + 16] if dtype == "float32" else [first * 2]
    return widened(dtype, [word for offset in offsets for word in load_vector("global", array + offset)])


def store_floats(dtype: str, array: Int64, first: Int64, values: list[Float32]) -> None:
    """Stores eight neighbouring entries of a float32, bfloat16 or float16 array in global memory."""
    if dtype != "float32":
        store_vector("global", array + first * 2, packed(dtype, values))
        return
    for half in (0, 1):
        store_vector("global", array + first * 4 + 16 * half, values[4 * half :][:4])


def fetch_add(address: Uint32 | Int64, amount: Any, when: Boolean) -> Uint32:
    """Adds atomically to a word of global or shared memory. Gives its old value, or 0 if `when` is false."""
    space = "global" if address.dtype is Int64 else "shared"
    return asm(f"@$4 atom.{space}.add.u32 $0, [$2], $3;", [Uint32], Uint32(0), address, amount, when, tied=1)[0]


def increment(address: Uint32, when: Boolean) -> None:
    """Adds 1 atomically to a word of shared memory."""
    predicated("red.shared.add.u32 [$0], 1;", when, address)
