PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --constraint constraints.txt
DEMO := runs/demo-$(shell date +%Y%m%d-%H%M%S)
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(wildcard src/corral/fused/core/*)
# The tests run simulators in a second, old Python. Any of these can make one.
CONDA := $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))

.PHONY: demo docs test lint gpu-check release-check

demo: .venv/installed
	$(BIN)/corral train HalfCheetah-v5 --population 4 --steps 300000 --eval-steps 50000 --eval-episodes 2 --out $(DEMO)
	$(BIN)/corral report $(DEMO)
	@echo "Open this in a browser: file://$(abspath $(DEMO))/report.html"

docs: .venv/installed-docs
	$(BIN)/sphinx-build --fail-on-warning --fresh-env --quiet --doctree-dir build/doctrees docs build/docs
	@echo "Open this in a browser: file://$(abspath build/docs/index.html)"

# Without bytecode, each of the thousands of processes that the tests start would compile its modules again.
test: export PYTHONDONTWRITEBYTECODE :=
test: .venv/installed-dev .venv38
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(PYTEST_FLAGS)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(shell find src tests -name '*.[ch]' -o -name '*.[ch]pp')

gpu-check:
	$(PYTHON) benchmarks/gpu_check.py $(PARTS) $(if $(WHEELS),--wheels $(WHEELS)) $(if $(REHEARSE),--rehearse)

release-check:
	$(PYTHON) tests/release/release_check.py $(if $(PARTS),--parts $(PARTS)) $(if $(TESTS),--tests $(TESTS))

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: $(BUILD_INPUTS) | $(BIN)/pip
	@echo "Installing Corral, torch and MuJoCo into .venv, and compiling the fast engine. This takes a few minutes, once."
	$(PIP) --editable '.[mujoco]'
	touch $@

.venv/installed-dev: $(BUILD_INPUTS) | $(BIN)/pip
	$(PIP) --quiet --editable '.[dev]'
	touch $@ .venv/installed .venv/installed-docs

.venv/installed-docs: $(BUILD_INPUTS) | $(BIN)/pip
	$(PIP) --quiet --editable '.[docs]'
	touch $@

.venv38:
ifneq ($(CONDA),)
	$(CONDA) create --yes --quiet --prefix $(CURDIR)/$@ --override-channels --channel conda-forge python=3.8 pip
	$@/bin/pip install --quiet gym==0.23.1 pygame || (rm -r $@; false)
else
	@echo "No micromamba, mamba or conda to make a Python 3.8 with: the tests that need one will skip."
endif
