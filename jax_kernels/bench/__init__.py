"""The benchmark harness. It checks an operation's result, then times it beside its peers: XLA, torch and others."""
