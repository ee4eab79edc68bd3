"""Exact top-k kernels, which select along the last axis.

There are four algorithms: lanes.py for short rows, chunks.py for long ones, filter.py for a large k, and buckets.py for
any k. planning/sample_sort.py says when the last is used, and planning/heuristic.py chooses among the others.

These terms are used throughout:

- A vector is 16 bytes of a row, which one instruction loads.
- A key is an element's bits, mapped to an unsigned integer that is larger the better the element is (rows.py).
- A rank is a key and the element's complemented index in one 64-bit integer (sources.py). No two ranks of a row are
  equal, and the larger is the better.
- A winner is one of the k best elements of its row.
- A key or a rank reaches a threshold if it is greater than or equal to it. A survivor is an element that does.
- A list is an array of ranks in shared memory, which holds the candidates that a block goes on to sort.
"""
