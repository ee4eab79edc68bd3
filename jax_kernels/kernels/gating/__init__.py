"""The products of a gated layer in training, each with the elementwise steps beside it fused in."""
