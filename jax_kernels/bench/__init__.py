"""The benchmark harness: checks each result, then times it beside its peers."""
