"""The products that train a gated layer, `activation(x @ gate) * (x @ up)`, with their elementwise steps fused in."""
