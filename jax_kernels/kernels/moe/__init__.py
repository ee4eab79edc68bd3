"""The kernels of a mixture-of-experts layer. operations/moe/launches.py shows how they follow each other.

An entry is one of a token's k choices of expert, and is numbered `token * k + j`. The routing sorts the entries by
expert, and an entry's row is its position in that order. So each expert has a group of consecutive rows.
"""
