PYTHON ?= python3
OLDEST ?= python3.10
NEWEST ?= python3.14
BIN := .venv/bin
# Most tests wait on Slurm, so more of them than there are cores can run side by side.
JOBS ?= 6
PYTEST = -m pytest -n $(JOBS) --dist worksteal $(ARGS)
# Where PYTHONDONTWRITEBYTECODE is set, each of the many Pythons that tests start would compile these anew.
COMPILE = -m compileall -q picklesubmit tests
# So would each pytest process compile the tests. These runs store the bytecode of whatever they import.
CACHING = env -u PYTHONDONTWRITEBYTECODE
COLLECT = -m pytest --slurm none --collect-only -qq >/dev/null
# Compiling every installed file takes minutes, so the other Pythons compile only what the tests use.
IMPORT = -c 'import hydra, loguru, matplotlib.pyplot, optuna, pandas, polars, pydantic.main, rich.live, sklearn.svm'

.PHONY: demo quick test bytecode releases site frameworks lint compatibility oldest newest docs bench clean

demo: .venv/installed-examples
	$(BIN)/python examples/sweep.py

quick: JOBS = 2
quick: lint bytecode
	$(BIN)/python $(PYTEST) --slurm none -m quick

test: bytecode
	$(BIN)/python $(PYTEST)

bytecode: .venv/installed-dev
	$(BIN)/python $(COMPILE)
	$(CACHING) $(BIN)/python $(COLLECT)

# tests/selection.py says which tests are repeated on other releases and Pythons.
releases: bytecode
	$(BIN)/python $(PYTEST) --slurm 22.05 -m "slurm and not one_release" tests/test_contract.py tests/faults
	$(BIN)/python $(PYTEST) --slurm 26.05 -m "slurm and not one_release" tests/test_contract.py tests/faults

site: JOBS = 4
site: bytecode
	$(BIN)/python $(PYTEST) --site -m slurm tests/test_contract.py tests/test_site.py
	$(BIN)/python $(PYTEST) --site --slurm 26.05 -m "not one_release" tests/test_site.py

# Importing torch keeps a core busy for seconds, so fewer of these run side by side.
frameworks: JOBS = 3
frameworks: .venv-frameworks/installed
	.venv-frameworks/bin/python $(COMPILE)
	$(CACHING) .venv-frameworks/bin/python $(PYTEST) tests/frameworks \
		tests/release/test_pickled_names.py::test_every_listed_name_loads

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	shellcheck picklesubmit/_script/*/*.sh

compatibility: oldest newest

oldest newest: JOBS = 3
oldest: REPEATED = not install and not one_python
newest: REPEATED = not install and not one_python and not lowest_versions
oldest newest: %: .venv-%/installed
	.venv-$@/bin/python $(COMPILE)
	$(CACHING) .venv-$@/bin/python $(COLLECT)
	.venv-$@/bin/python $(PYTEST) --slurm none -m "$(REPEATED)"

docs: .venv-docs/installed
	.venv-docs/bin/sphinx-build --quiet --fail-on-warning --fresh-env docs build/docs
	@echo "Open build/docs/index.html"

bench: .venv/installed-bench
	PYTHONPATH=tests $(BIN)/python benchmarks/run.py $(ARGS)

clean:
	rm -rf build .venv .venv-* .hypothesis .mypy_cache .pytest_cache .ruff_cache

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

.venv-oldest/installed: pyproject.toml
	@# The pip that comes with Python 3.10 loses its way among these pins.
	$(OLDEST) -m venv --clear --upgrade-deps .venv-oldest
	@# Each lower bound in pyproject.toml becomes a pin. pandas 2.0 does not say that it needs NumPy 1.
	{ sed -n '/^\[project\]/,/^\[tool/p' pyproject.toml | grep -oE '"[a-z-]+>=[0-9.]+' | sed 's/"//; s/>=/==/'; \
		echo 'numpy<2'; } | tee .venv-oldest/lowest.txt
	.venv-oldest/bin/python -m pip install --quiet --no-compile --constraint .venv-oldest/lowest.txt --editable '.[test]'
	$(CACHING) .venv-oldest/bin/python $(IMPORT)
	touch $@

.venv-newest/installed: pyproject.toml
	$(NEWEST) -m venv --clear .venv-newest
	.venv-newest/bin/python -m pip install --quiet --no-compile --editable '.[test]'
	$(CACHING) .venv-newest/bin/python $(IMPORT)
	touch $@

.venv-docs/installed: pyproject.toml
	$(PYTHON) -m venv .venv-docs
	.venv-docs/bin/python -m pip install --quiet --editable '.[docs]'
	touch $@

.venv-frameworks/installed: pyproject.toml
	$(PYTHON) -m venv .venv-frameworks
	.venv-frameworks/bin/python -m pip install --quiet --no-compile --editable '.[frameworks]'
	$(CACHING) .venv-frameworks/bin/python -c 'import hydra, optuna, pandas, picklesubmit.lightning, tensorboardX'
	touch $@
