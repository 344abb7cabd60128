# Every target sets up what it needs in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# uv reads none of pip's settings, so pass on the one that says where local wheels lie.
export UV_FIND_LINKS ?= $(PIP_FIND_LINKS)
ifeq ($(UV_FIND_LINKS),)
unexport UV_FIND_LINKS
endif
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --dist worksteal

.PHONY: test suite demo lint docs test-long test-models test-oldest test-newest test-xla test-neon clean

test: $(VENV)/.ready
	$(MAKE) -j2 lint docs suite

suite: $(VENV)/triton-oldest
	$(PYTEST) --durations=15

demo: $(VENV)/.ready
	$(BIN)/python examples/train.py

lint: $(VENV)/.ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.ready
	$(BIN)/mkdocs build --strict --quiet

# Every grid in full, the slowest tests, and twenty times the random cases.
test-long: $(VENV)/triton-oldest
	PROPERTY_SCALE=20 $(PYTEST) --timeout=0

# Every model type of transformers that can be built tiny, against "eager".
test-models: $(VENV)/.ready
	MODEL_TYPES=all HF_HUB_OFFLINE=1 $(PYTEST) tests/models/test_sweep.py

# JAX's newest releases need a recent Python, which PYTHON names. Flax does not import beside them.
test-newest: LEFT_OUT := --ignore tests/jax_frontend/test_compat.py
test-oldest test-newest: test-%: $(VENV)/.ready
	$(BIN)/uv venv --quiet --allow-existing --python $(PYTHON) .venv-$*
	$(INSTALL) --upgrade --python .venv-$*/bin/python --editable . --group $*
	$(INSTALL) --python .venv-$*/bin/python --no-deps --target .venv-$*/triton-oldest triton==3.6.0
	OMP_NUM_THREADS=1 .venv-$*/bin/pytest -n auto --dist worksteal $(LEFT_OUT)

# Needs Debian's qemu-user and binutils-aarch64-linux-gnu.
test-neon: $(VENV)/.ready
	$(PYTEST) tests/cpu/neon.py

# torch_xla links against libpython, which the loader does not find unless Python is the system's.
test-xla: .venv-xla/.ready
	LD_LIBRARY_PATH="$$(.venv-xla/bin/python -c 'import sysconfig; print(sysconfig.get_config_var("LIBDIR"))')$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH}" \
		OMP_NUM_THREADS=1 .venv-xla/bin/pytest tests_xla

# About 8 GB: torch_xla pins older releases of torch and JAX than the rest of the tests use.
.venv-xla/.ready: pyproject.toml
	test -x .venv-xla/bin/python || $(PYTHON) -m venv .venv-xla
	.venv-xla/bin/python -m pip install --quiet uv
	.venv-xla/bin/uv pip install --quiet --python .venv-xla/bin/python --editable . --group xla
	touch $@

$(VENV)/.ready: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	$(INSTALL) --python $(BIN)/python --editable . --group dev
	touch $@

# The Hopper kernels must compile well on the oldest supported Triton too.
$(VENV)/triton-oldest: | $(VENV)/.ready
	$(INSTALL) --python $(BIN)/python --no-deps --target $@ triton==3.6.0

clean:
	rm -rf .venv .venv-* site dist
