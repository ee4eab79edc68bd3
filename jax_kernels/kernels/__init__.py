"""The CuTeDSL kernels, a folder for each family. Only plan.py and its helpers run without the compiler."""
