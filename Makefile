PYTHON ?= python3
BIN := .venv/bin
# Most tests wait on Slurm, so more of them than there are cores can run side by side.
JOBS ?= 6

.PHONY: demo test lint bench clean

demo: .venv/installed-examples
	$(BIN)/python examples/sweep.py

test: .venv/installed-test
	$(BIN)/python -m pytest -n $(JOBS) --dist worksteal $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

bench: .venv/installed-bench
	PYTHONPATH=tests $(BIN)/python benchmarks/run.py $(ARGS)

clean:
	rm -rf .venv .hypothesis .mypy_cache .pytest_cache .ruff_cache

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
