# `make bench` and `make test` do all the set-up that they need. ARGS goes to the command that they run.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# JAX's CUDA plugin, where there is a GPU. CUDA 13 needs a driver from 580 on.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -oE -m1 '^[0-9]+')
CUDA := $(if $(DRIVER),$(shell [ $(DRIVER) -ge 580 ] && echo ,cuda13 || echo ,cuda12))

.PHONY: setup bench test lint precompile-bench precompile-tests

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml CMakeLists.txt $(wildcard ffi/*.cc ffi/*.h)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev$(CUDA)]'
	touch $@

bench: setup
	$(BIN)/jax-kernels bench $(ARGS)

# Without a GPU, most of the tests' time is XLA's, which compiles many small programs for the CPU.
test: setup
	$(if $(DRIVER),,JAX_DISABLE_MOST_OPTIMIZATIONS=1 OMP_NUM_THREADS=1) \
	  $(BIN)/pytest $(if $(DRIVER),,--numprocesses auto --maxprocesses 8 --dist worksteal) $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# These two need no GPU. They fill the cache for an H100 host that has no compiler.
precompile-bench: setup
	$(BIN)/jax-kernels precompile --target h100 $(ARGS)

precompile-tests: setup
	$(BIN)/pytest --precompile $(ARGS)
