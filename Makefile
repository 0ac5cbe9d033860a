PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Why is the sky blue?

# Unexpanded and by way of the environment, so that neither make nor the shell reads them as code.
export RUN_MODEL := $(value MODEL)
export RUN_PROMPT := $(value PROMPT)
unexport MODEL PROMPT

BIN := .venv/bin
PROJECTS := $(wildcard core/pyproject.toml plugins/*/pyproject.toml plugin-*/pyproject.toml)
# One needs a cross-compiler and the other Triton, which `make run` should not pay for.
EXTRA := plugin-rvv/pyproject.toml plugin-gpu/pyproject.toml

.PHONY: run test test-slow wheels rvv-wheel lint

run: .venv/installed
	@$(BIN)/kernport generate -- "$$RUN_MODEL" "$$RUN_PROMPT"

test: .venv/group-test
	$(BIN)/pytest

test-slow: .venv/group-test .venv/group-peers .emulators/unpacked .llama-cpp/unpacked .blas/unpacked .python-newest/bin/python
	$(BIN)/pytest -m slow

wheels: .venv/installed
	$(BIN)/pip wheel --no-deps --wheel-dir dist $(addprefix ./,$(dir $(PROJECTS)))

rvv-wheel: .venv/installed
	$(BIN)/pip wheel --no-deps --wheel-dir dist ./plugin-rvv

lint: .venv/group-lint .venv/group-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tools/check_neutral.py

# One pip command names every sibling by path, so none is looked for in a package index.
.venv/installed: $(PROJECTS)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=25.1'
	$(BIN)/pip install --quiet $(addprefix --editable ./,$(dir $(filter-out $(EXTRA),$(PROJECTS))))
	@touch $@

.venv/extra: .venv/installed
	$(BIN)/pip install --quiet --no-deps $(addprefix --editable ./,$(dir $(EXTRA)))
	@touch $@

.venv/group-%: .venv/extra pyproject.toml
	$(BIN)/pip install --quiet --group $*
	@touch $@

.emulators/unpacked: tools/make-emulators tools/debian.sh
	tools/make-emulators .emulators
	@touch $@

.blas/unpacked: tools/make-blas tools/debian.sh
	tools/make-blas .blas
	@touch $@

.llama-cpp/unpacked: tools/make-llama-cpp
	tools/make-llama-cpp .llama-cpp
	@touch $@

.python-newest/bin/python:
	micromamba create --quiet --yes --prefix "$(CURDIR)/.python-newest" --channel conda-forge python=3.15
