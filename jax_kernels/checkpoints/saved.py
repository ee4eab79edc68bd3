"""What `save_pretrained` writes for a model that holds Quantized weights, which is their leaves.

A placeholder of one entry may stand under each such weight's own name. Stock transformers refuses its shape, where it
would initialise a missing weight at random.
"""

from jax_kernels.checkpoints.folder import Entry, Json
from jax_kernels.checkpoints.layer import Format, Layer, Leaves
from jax_kernels.operations.quantized import format_code
from jax_kernels.operations.quantized.array import LEAVES

METHOD, VERSION = "jax_kernels", 1
_IN_LINEAR = "quantized"  # A linear layer holds its weight under this name. Experts hold theirs under their own.
_NAMES = (*LEAVES, "format_code")


def weight_of(owner: str) -> str:
    """The name that a weight would have had, from that of its Quantized."""
    return owner.removesuffix(_IN_LINEAR) + "weight" if owner.rpartition(".")[2] == _IN_LINEAR else owner


class Saved(Format):
    keys = ("*", *(f"{owner}.{name}" for owner in (_IN_LINEAR, "*") for name in _NAMES))

    def __init__(self, config: Json) -> None:
        super().__init__(config)
        if (version := config.get("version")) != VERSION:
            raise ValueError(
                f"this model was saved in version {version!r:.60}, and this release reads version {VERSION}"
            )

    def weight_name(self, name: str, entry: Entry) -> str | None:
        owner, _, leaf = name.rpartition(".")
        return weight_of(owner) if leaf in ("format_code", "scales") else None

    def parts(self, layer: Layer) -> Leaves:
        owner = _IN_LINEAR if layer.name.rpartition(".")[2] == "weight" else "*"
        format_ = format_code.decode(int(layer.read(f"{owner}.format_code", "int64", ())))
        present = (name for name in LEAVES if f"{owner}.{name}" in layer or name in LEAVES[:2])
        leaves = {name: layer.read(f"{owner}.{name}") for name in present}
        *rows, width = layer.matrix_shape(f"{owner}.values")
        k = 2 * width - format_.padding if format_.has_nibbles else width
        return Leaves(leaves, format_.dtype, format_.block, (*rows, k))
