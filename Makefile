# Each target first sets up what it needs in .venv.
PYTHON ?= python3
INSTALL = .venv/bin/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test lint

demo: .venv/plot.installed
	.venv/bin/python examples/compare_providers.py

test: .venv/dev.installed
	.venv/bin/python -m pytest $(PYTEST_ARGS)

lint: .venv/dev.installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

.venv/%.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) '.[$*]'
	touch $@
