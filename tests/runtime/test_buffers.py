import gc
import sys

import jax.numpy as jnp
import numpy as np
import pytest

import jax_kernels as jk

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


class Producer:
    """Exports a NumPy array, but claims that it is on a GPU."""

    def __init__(self, array=X):
        self.array, self.calls = array, []

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, **keywords):
        self.calls.append(keywords)
        return self.array.__dlpack__()


@pytest.mark.parametrize("view", [X, X.T, X[1, :, 1::2], X[::-1], np.array(3, np.int8), X.astype("complex64"), X > 0])
def test_views(view):
    strides = tuple(stride // view.itemsize for stride in view.strides)
    for buffer in (view, Producer(view)):
        found = jk.probe(buffer)
        assert (found.pointer, found.shape, found.strides, found.dtype) == (
            view.ctypes.data,
            view.shape,
            strides,
            view.dtype,
        )


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "uint16"])
def test_jax_and_numpy_arrays(dtype):
    array = jnp.asarray(X, dtype)
    found = jk.probe(array)
    assert (found.pointer, found.strides, found.dtype) == (array.unsafe_buffer_pointer(), (12, 4, 1), array.dtype)
    assert jk.probe(np.broadcast_to(np.asarray(array), (2, 2, 3, 4))).strides == (0, 12, 4, 1)


def test_a_gpu_producer_is_asked_not_to_synchronise_and_a_cpu_one_gets_no_stream():
    producer = Producer()
    jk.probe(producer)
    producer.__dlpack_device__ = lambda: (1, 0)
    jk.probe(producer)
    assert producer.calls == [{"stream": -1, "max_version": (1, 0)}, {"max_version": (1, 0)}]


def test_a_read_only_producer():
    class Faithful(Producer):
        def __dlpack__(self, stream=None, **keywords):
            return self.array.__dlpack__(**keywords)

    frozen = np.broadcast_to(X, (2, *X.shape))
    assert jk.probe(Faithful(frozen)).strides == (0, 12, 4, 1)


def test_a_producer_that_takes_no_stream_is_retried():
    class Old(Producer):
        def __dlpack__(self):
            return self.array.__dlpack__(max_version=(1, 0))

    assert jk.probe(Old()).shape == X.shape


def test_a_type_error_from_inside_surfaces_after_one_call():
    class Broken(Producer):
        def __dlpack__(self, stream=None):
            self.calls.append(stream)
            raise TypeError("got an unexpected keyword argument 'stream'")

    producer = Broken()
    with pytest.raises(TypeError, match="unexpected keyword"):
        jk.probe(producer)
    assert producer.calls == [-1]


def test_the_cuda_interface_comes_first_where_it_can_spell_the_dtype():
    producer = Producer()
    producer.__cuda_array_interface__ = {"data": (4096, False), "shape": (2, 3), "strides": (2, 4), "typestr": "<f2"}
    found = jk.probe(producer)
    assert (found.pointer, found.strides, found.dtype, found.device, producer.calls) == (
        4096,
        (1, 2),
        np.float16,
        ("cuda", 0),
        [],
    )
    producer.__cuda_array_interface__["typestr"] = "<V2"
    assert jk.probe(producer).pointer == X.ctypes.data


def test_the_capsule_is_not_leaked():
    array = np.zeros(3)
    before = sys.getrefcount(array)
    jk.probe(Producer(array))
    gc.collect()
    assert sys.getrefcount(array) == before


def test_other_things_are_refused():
    with pytest.raises(TypeError, match="got list"):
        jk.probe([1, 2])
    producer = Producer()
    producer.__dlpack__ = lambda stream: "capsule"
    with pytest.raises(TypeError, match="must return a DLPack capsule"):
        jk.probe(producer)


def test_cupy_and_jax_on_the_gpu(gpu):
    gpu.or_skip()
    array = pytest.importorskip("cupy").asarray(X)[:, 1:].T
    found = jk.probe(array)
    assert (found.pointer, found.strides, found.device) == (array.data.ptr, (1, 4, 12), ("cuda", 0))
    assert jk.probe(jnp.asarray(X, "bfloat16")).device == ("cuda", 0)
