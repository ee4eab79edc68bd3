"""The top k of `queries @ database.T`, without storing that product.

A chunk is a run of consecutive rows of the database. The first pass is a GEMM that keeps only a summary of each chunk's
scores, and later kernels find the best rows from those. operations/search/pipeline.py has the algorithm.
"""
