"""The errors and the warning of this package."""


class KernelError(RuntimeError):
    """A kernel could not be found, compiled, loaded or launched."""


class CacheWarning(UserWarning):
    """The cache cannot do its job. Calls still work, but compile more often."""
