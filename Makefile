# make demo [TEXT=file]        train a small model with optax and with adam_optax
# make test                    run the tests
# make quick                   run a sample of them, in about a minute
# make test-gpu                compare every mode with the float64 reference on a GPU
# make upstream                run optax's own tests with our Adam swapped in
# make lint                    ruff and pyright
# make bench [ONLY=step]       measure, on a GPU if there is one, and write docs/benchmarks.md
# make quality                 the same for training quality, which takes longer

PYTHON ?= python3
VENV ?= .venv
RUN = $(VENV)/bin/python
BENCH := $(shell nvidia-smi -L >/dev/null 2>&1 && echo gpu-)bench

.PHONY: demo test quick test-gpu upstream lint bench quality

demo: $(VENV)/installed-demo
	$(RUN) examples/language_model.py $(if $(TEXT),"$(TEXT)")

test: $(VENV)/installed-test
	$(RUN) -m pytest -q -n 2 --dist worksteal

quick: $(VENV)/installed-test
	$(RUN) -m pytest -q -n 2 --dist worksteal -m quick

# With JAX_PLATFORMS set, JAX raises an error if there is no GPU instead of falling back to the CPU.
test-gpu: $(VENV)/installed-test $(VENV)/installed-kernels
	JAX_PLATFORMS=cuda,cpu $(RUN) -m pytest -q -n 4 --dist worksteal -m gpu

upstream: $(VENV)/installed-upstream
	$(RUN) -m tests.upstream -q -n 2

lint: $(VENV)/installed-test $(VENV)/installed-lint
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m pyright --pythonpath $(RUN)

bench: $(VENV)/installed-$(BENCH)
	$(RUN) -m benchmarks.run $(if $(ONLY),--only $(ONLY))

quality: $(VENV)/installed-$(BENCH)
	$(RUN) -m benchmarks.run --only quality

$(VENV)/pyvenv.cfg:
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 15) or sys.exit("This needs Python 3.15 or newer: set PYTHON.")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed-%: pyproject.toml $(VENV)/pyvenv.cfg
	$(RUN) -m pip install --quiet --disable-pip-version-check --no-compile --editable ".[$*]"
	touch $@
