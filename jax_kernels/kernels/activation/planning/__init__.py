"""The planning of the activation's kernel, which does not import the compiler."""
