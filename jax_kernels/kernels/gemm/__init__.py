"""Matrix products. parts.py describes the parts that a kernel is built from, and entries.py assembles them."""
