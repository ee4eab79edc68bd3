"""The errors and the warnings of this package."""


class KernelError(RuntimeError):
    """A kernel could not be found, compiled, loaded or launched."""


class CacheWarning(UserWarning):
    """The cache cannot do its job. Calls still work, but compile more often."""


class FallbackWarning(UserWarning):
    """No kernel serves a call on an NVIDIA GPU, and the plain version can take several times as long."""
