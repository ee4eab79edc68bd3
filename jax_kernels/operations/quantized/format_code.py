"""The integer in which torch's `state_dict` holds a Quantized's format. Its decimal digits are the format's fields."""

from jax_kernels.operations.quantized.array import VERSIONS, Format

_FIELD_DIGITS = {"version": 1, "dtype": 2, "padding": 2, "block rows": 7, "block length": 7}  # from the highest down
# A dtype is stored as its position here, so a new one goes at the end.
_DTYPES = ("float8_e4m3fn", "int8", "int4", "float4_e2m1fn", "nf4")


def encode(format_: Format) -> int:
    """Packs a format. A block size of None is stored as 0."""
    code, fields = 0, (format_.version, _DTYPES.index(format_.dtype), format_.padding, *format_.block)
    for field, digits in zip(fields, _FIELD_DIGITS.values(), strict=True):
        code = code * 10**digits + min(field or 0, 10**digits - 1)
    return code


def decode(code: int) -> Format:
    """Unpacks a format, or raises ValueError if it is a later release's."""
    fields = {}
    for name, digits in reversed(_FIELD_DIGITS.items()):
        code, fields[name] = divmod(code, 10**digits)
    if fields["version"] not in VERSIONS or fields["dtype"] >= len(_DTYPES):
        raise ValueError(f"format {fields['version']}, which this release does not read")
    block = fields["block rows"] or None, fields["block length"] or None
    return Format(_DTYPES[fields["dtype"]], block, fields["padding"], fields["version"])


def describe(code: int) -> str:
    try:
        format_ = decode(code)
    except ValueError as error:
        return str(error)
    further = "" if format_.version == 1 else f" in format {format_.version}"
    return f"{format_.dtype} in blocks of {format_.block}{further}, with {format_.padding} entries of padding"
