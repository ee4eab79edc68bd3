"""Entry-wise functions on the GPU: the steps that every epilogue uses, and a kernel that only applies a function."""
