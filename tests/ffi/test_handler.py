"""The C++ loader, launcher and handler, against the double."""

import ctypes
import json

import jax
import numpy as np
import pytest

from jax_kernels.authoring import Pointer, Size, run_tunable
from jax_kernels.jax.custom_call import FFI_TARGET
from jax_kernels.runtime.cache import kernel_cache
from jax_kernels.runtime.launch import encode, resolve
from jax_kernels.runtime.loader import extension
from jax_kernels.runtime.target import THIS_MACHINE, parse_target
from tests.support import double as the_double
from tests.support import models, processes, scale

X = scale.X


def code(name, **static):
    return json.dumps({"name": name, "static": list(static.items())}).encode()


def call(content, words, *inputs):
    attributes = {"name": "my_kernel", "digest": content.hex(), "code": content, "arguments": np.array(words, np.int64)}
    return np.asarray(jax.ffi.ffi_call(FFI_TARGET, jax.ShapeDtypeStruct((16,), "int32"))(*inputs, **attributes))


def test_arguments_are_packed_in_order(double, monkeypatch):
    seen = []
    monkeypatch.setitem(
        the_double.KERNELS, "spy", lambda _, slots: seen.extend([*slots[2:], models.view(slots[0], (1,), "float32")[0]])
    )
    arguments = [
        Pointer(1),
        Pointer(2),
        Size(0),
        Size(0, 0, -1),
        Size.of(0, -1),
        Size.of(0, 1),
        Size(1, 0, -1),
        Size(2),
        -(2**40),
        -1.5,
    ]
    call(code("spy"), encode(arguments), np.zeros((2, 3, 5), "float32"), np.full(4, 7, "float32"))
    wanted = [30, 6, 5, 3, 1, 16, -(2**40), int(np.float32(-1.5).view(np.int32))]
    assert seen == [*wanted, 7]
    assert resolve(arguments, [(2, 3, 5), (4,), (16,)])[2:] == wanted


@pytest.mark.parametrize("target", ["jax_kernels_v1", "jax_kernels_rows_v1"])
def test_version_1_of_the_call_still_runs(double, target):
    """Exported programs hold these very names and words."""
    words = np.array([1, 0, 0, 0, 1, 1, 0, 0, 2, 0, 0, 64, 0, 0x40200000, 0, 0], np.int64)
    run = jax.ffi.ffi_call(target, jax.ShapeDtypeStruct(X.shape, X.dtype))
    got = run(X, name="scale", digest="version 1", code=code("scale", mood="fine"), arguments=words)
    np.testing.assert_array_equal(got, 2.5 * X)


def test_a_kernel_is_loaded_once(double):
    tunable, library = scale.declare(default=scale.Config(96, "new")), the_double.install()
    before = library.double_loads()
    for x in (X, X[:2], X):
        np.testing.assert_array_equal(run_tunable(tunable, x), 2.5 * x)
    assert (library.double_loads() - before, len(the_double.launches)) == (1, 3)


def test_two_devices_share_one_load(double):
    library, content = the_double.install(), code("scale", mood="shared")
    before = library.double_loads()
    for device in (0, 1):
        extension.load("my_kernel", content.hex(), content, device)
    assert library.double_loads() - before == 1


def test_an_object_for_another_machine_type_is_refused_before_it_is_loaded(double):
    library, other = the_double.install(), {"x86_64": (183, "aarch64"), "aarch64": (62, "x86_64")}[THIS_MACHINE]
    before = library.double_loads()
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"for {other[1]} hosts, and this host is {THIS_MACHINE}"):
        call(b"\x7fELF".ljust(18, b"\0") + bytes([other[0], 0]), SCALE, X)
    assert library.double_loads() == before


def test_a_card_that_refuses_a_kernel_is_named(double, compiler):
    content = b"unloadable" + kernel_cache.get(scale.spec(), scale.H100).code
    with pytest.raises(RuntimeError, match=r"for sm_90, and device 1 \(NVIDIA T400\) is sm_75.*CUDA_VISIBLE_DEVICES"):
        extension.load("my_kernel", "for two cards", content, 0)


def test_a_kernel_for_another_card_names_both(gpu):
    a100 = parse_target("a100")
    entry = kernel_cache.get(scale.spec(), a100)  # `pytest --precompile` compiles it here.
    gpu.or_skip()
    program = """
        import pytest, jax, jax_kernels as jk
        from jax_kernels.authoring import run_tunable
        from tests.support.scale import X, declare
        with pytest.raises(RuntimeError) as caught, jk.target("a100"):
            jax.block_until_ready(run_tunable(declare(), X))
        print(caught.value)
    """
    message = processes.python(program)
    assert entry.arch == "sm_80"
    assert all(words in message for words in ("for sm_80", "is sm_90", "CUDA_VISIBLE_DEVICES"))


SCALE = encode([Pointer(0), Pointer(1), 1, 1.0])


@pytest.mark.parametrize(
    ("content", "words", "message"),
    [
        (b"unreadable", SCALE, "reading the object file failed with CuteDSLRT_Error_InvalidBinary"),
        (b"unloadable", SCALE, "loading failed with CuteDSLRT_Error_CudaError"),
        (code("scale", mood="faults"), SCALE, r"launching failed with CUDA_ERROR_ILLEGAL_ADDRESS \(CUDA error 700\)"),
        (code("scale", mood="mumbles"), SCALE, "launching failed .* 12345"),
        (code("scale"), encode([Pointer(2)]), "an argument names buffer 2, but the call has 2"),
        (code("scale"), encode([Pointer(0, align=2**50)]), "buffer 0 is not aligned to .*optimization_barrier"),
        (code("scale"), [9, 0, 0, 0], "an argument has the unknown kind 9"),
        (code("scale"), encode([0] * 65), "its argument list is malformed or too long"),
    ],
)
def test_errors_name_the_kernel_and_the_cause(double, content, words, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"kernel my_kernel: {message}"):
        call(content, words, X)


@pytest.mark.parametrize("current", [0, 1], ids=["no context", "device 0"])
def test_the_callers_device_stays_current(double, current):
    driver, context, out = the_double.install(), ctypes.c_ssize_t(), np.empty_like(X)
    slots = [X.ctypes.data, out.ctypes.data, X.size, 0]

    def on_device_1(content, device=1):
        try:
            extension.Launches([(extension.load("my_kernel", content.hex(), content, device), slots, [])]).run(77, [])
        finally:
            driver.cuCtxGetCurrent(ctypes.byref(context))
            assert context.value == current

    driver.cuCtxSetCurrent(ctypes.c_ssize_t(current))
    on_device_1(code("scale", mood="fine"))
    assert the_double.launches == [("scale", 1, 77)]
    for content, device in ((b"unloadable", 1), (code("scale", mood="faults"), 1), (code("scale", mood="fine"), 5)):
        with pytest.raises(RuntimeError, match="kernel my_kernel"):
            on_device_1(content, device)


def test_a_missing_runtime_library_says_what_to_set():
    program = """
        from jax_kernels.runtime.loader import extension
        try:
            extension.load("my_kernel", "", b"", 0)
        except RuntimeError as error:
            print(error)
    """
    message = processes.python(program, JAX_KERNELS_RUNTIME_LIBRARY="/nowhere/lib.so")
    assert all(words in message for words in ("my_kernel", "/nowhere/lib.so", "JAX_KERNELS_RUNTIME_LIBRARY"))
