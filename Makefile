PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Why is the sky blue?

# Unexpanded and by way of the environment, so that neither make nor the shell reads them as code.
export RUN_MODEL := $(value MODEL)
export RUN_PROMPT := $(value PROMPT)
unexport MODEL PROMPT

BIN := .venv/bin
PROJECTS := $(wildcard core/pyproject.toml plugins/*/pyproject.toml plugin-*/pyproject.toml)
# It needs a cross-compiler to build, which only the tests and the RISC-V wheel should pay for.
CROSS := plugin-rvv/pyproject.toml

.PHONY: run test test-slow rvv-wheel lint

run: .venv/installed
	@$(BIN)/kernport generate -- "$$RUN_MODEL" "$$RUN_PROMPT"

test: .venv/group-test
	$(BIN)/pytest

test-slow: .venv/group-test .venv/group-peers .emulators/unpacked
	$(BIN)/pytest -m slow

rvv-wheel: .venv/installed
	$(BIN)/pip wheel --no-deps --wheel-dir dist ./$(dir $(CROSS))

lint: .venv/group-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tools/check_neutral.py

# One pip command names every sibling by path, so none is looked for in a package index.
.venv/installed: $(PROJECTS)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=25.1'
	$(BIN)/pip install --quiet $(addprefix --editable ./,$(dir $(filter-out $(CROSS),$(PROJECTS))))
	@touch $@

.venv/cross: .venv/installed
	$(BIN)/pip install --quiet --no-deps --editable ./$(dir $(CROSS))
	@touch $@

.venv/group-%: .venv/cross pyproject.toml
	$(BIN)/pip install --quiet --group $*
	@touch $@

.emulators/unpacked: tools/make-emulators
	tools/make-emulators .emulators
	@touch $@
