"""Takes the interpreter, its headers, nanobind and XLA's FFI headers from the `python3` on the PATH."""

_LOCATE = """
import sys, sysconfig, jaxlib, nanobind
print(sys.executable, sysconfig.get_path("include"), jaxlib.__path__[0] + "/include/xla", nanobind.__path__[0], sep="\\n")
"""

_BUILD = """
load("@bazel_tools//tools/python:toolchain.bzl", "py_runtime_pair")

package(default_visibility = ["//visibility:public"])

cc_library(
    name = "nanobind",
    srcs = ["nanobind/src/nb_combined.cpp"],
    hdrs = glob(["nanobind/include/**", "nanobind/ext/**/*.h", "python/**/*.h"]),
    copts = ["-std=c++17", "-fno-strict-aliasing", "-fvisibility=hidden"],
    includes = ["nanobind/include", "nanobind/ext/robin_map/include", "python"],
    textual_hdrs = glob(["nanobind/src/*"]),
)

cc_library(name = "xla_ffi", hdrs = glob(["jaxlib/xla/ffi/api/*.h"]), includes = ["jaxlib"])

py_runtime(name = "runtime", interpreter_path = %r, python_version = "PY3")

py_runtime_pair(name = "runtimes", py3_runtime = ":runtime")

toolchain(name = "toolchain", toolchain = ":runtimes", toolchain_type = "@bazel_tools//tools/python:toolchain_type")
"""

def _python_environment(ctx):
    found = ctx.execute(["python3", "-c", _LOCATE])
    if found.return_code:
        fail("the python3 on the PATH needs jax-kernels' dependencies, nanobind and pytest:\n" + found.stderr)
    interpreter, headers, xla, nanobind = found.stdout.splitlines()
    ctx.symlink(headers, "python")
    ctx.symlink(xla, "jaxlib/xla")
    ctx.symlink(nanobind, "nanobind")
    ctx.file("BUILD", _BUILD % interpreter)

python_environment = repository_rule(implementation = _python_environment, environ = ["PATH"], local = True)
