"""The shared memory of each architecture. Kernels import this, so an edit here changes their keys."""

# The most shared memory that one block may have.
SHARED_BYTES = {
    **dict.fromkeys(("sm_86", "sm_89", "sm_120a", "sm_121a"), 99 * 1024),
    **dict.fromkeys(("sm_90a", "sm_100a", "sm_103a"), 227 * 1024),
    "sm_80": 163 * 1024,
}
