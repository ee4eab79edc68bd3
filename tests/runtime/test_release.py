"""How long `to_torch` holds a JAX array after its tensor is freed. Events are made up, so no GPU is needed."""

import collections
import concurrent.futures

import pytest

torch = pytest.importorskip("torch")

from jax_kernels import bridge  # noqa: E402


class FinishedEvent:
    def __init__(self, during_query=lambda: None):
        self.during_query = during_query

    def query(self):
        self.during_query()
        return True


def test_another_thread_may_release_the_remaining_arrays_during_a_query(monkeypatch):
    def free_a_tensor_in_another_thread():
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            thread.submit(bridge._release_when_finished, "third", FinishedEvent()).result()

    held = collections.deque([("first", FinishedEvent(free_a_tensor_in_another_thread)), ("second", FinishedEvent())])
    monkeypatch.setattr(bridge, "_awaiting_release", held)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    bridge._release_finished()
    assert not held
