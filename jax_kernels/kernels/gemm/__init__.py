"""Matrix products. parts.py describes the parts of a kernel, entries.py assembles them, and driver.py runs them.

Whatever depends on the GPU's architecture is in arch/, behind the interfaces in hardware.py.
"""
