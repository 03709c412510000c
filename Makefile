# Each target first sets up what it needs in .venv. None needs a GPU, and each uses one if it is there.
PYTHON ?= python3
# The pinned versions exist only for these Pythons. Any other gets the newest that it can run.
PINNED_PYTHONS = 3.11 3.12 3.13 3.14
PYTHON_VERSION = $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_python_version())')
PINS = $(if $(filter $(PINNED_PYTHONS),$(PYTHON_VERSION)),--constraint constraints.txt)
INSTALL = .venv/bin/python -m pip install --quiet $(PINS) --editable
TORCHRUN = .venv/bin/torchrun --standalone --nproc-per-node 2
# Each process imports torch, and on a GPU they share its memory.
PYTEST = .venv/bin/python -m pytest --numprocesses logical --maxprocesses 8 --dist worksteal
# The oldest and the newest that the package supports.
TRITONS = 3.6.0 3.9.0

.PHONY: demo test quick kernels lint list verify bench examples docs site

demo: .venv/plot.installed
	.venv/bin/python examples/compare_providers.py

test: .venv/dev.installed
	$(PYTEST) $(PYTEST_ARGS)

quick: .venv/dev.installed
	$(PYTEST) -m 'not slow and not gpu and not hopper' $(PYTEST_ARGS)

# Compiles the kernels under each of TRITONS, and checks their machine code.
kernels: .venv/dev.installed $(TRITONS:%=.venv/triton-%)
	set -e; for version in $(TRITONS); do \
		PYTHONPATH=.venv/triton-$$version $(PYTEST) tests/kernels/test_offline_compile.py; \
	done

lint: .venv/dev.installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

# The commands, as in: make bench ARGS="--workloads flux --plot flux.png"
list verify bench: .venv/plot.installed
	.venv/bin/attention-dispatch $@ $(ARGS)

# dinov2_fp8.py downloads its model.
examples: .venv/examples.installed
	.venv/bin/python examples/forgetting_attention.py
	.venv/bin/python examples/block_selected_attention.py
	.venv/bin/python examples/diffusers_per_layer_and_step.py
	.venv/bin/python examples/train_packed_gpt.py --plot build/training.png
	.venv/bin/python examples/dinov2_fp8.py
	$(TORCHRUN) examples/parallel/wan.py
	$(TORCHRUN) examples/parallel/flux.py
	$(TORCHRUN) examples/parallel/train_causal_lm.py

# Fills in the tables and plots of the README and the docs from benchmarks/results/.
docs: .venv/plot.installed
	.venv/bin/python benchmarks/report.py
	.venv/bin/python scripts/support_table.py

# Builds the manual into build/site/. A link or an anchor that leads nowhere fails it.
site: .venv/site.installed
	.venv/bin/mkdocs build --strict

.venv/triton-%: | .venv/dev.installed
	.venv/bin/python -m pip install --quiet --no-deps --target $@ triton==$*

.venv/%.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) '.[$*]'
	touch $@
