"""The CuTeDSL kernels, a folder for each family. Only the files in its planning folder run without the compiler."""
