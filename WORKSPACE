workspace(name = "jax_kernels_project")

load("//:python_environment.bzl", "python_environment")

python_environment(name = "python")

register_toolchains("@python//:toolchain")
