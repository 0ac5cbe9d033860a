PYTHON ?= python3

# Unexpanded and by way of the environment, so that neither make nor the shell reads them as code.
export RUN_MODEL := $(value MODEL)
export RUN_PROMPT := $(value PROMPT)
unexport MODEL PROMPT

BIN := .venv/bin
PROJECTS := $(wildcard core/pyproject.toml plugins/*/pyproject.toml plugin-*/pyproject.toml)
INSTALL := $(PYTHON) tools/make.py install

.PHONY: run test test-slow slow-onnx-and-installs slow-others wheels rvv-wheel lint

run:
	@$(PYTHON) tools/make.py run "$$RUN_MODEL" "$$RUN_PROMPT"

test:
	$(PYTHON) tools/make.py test

test-slow: .emulators/unpacked .windows/unpacked .llama-cpp/unpacked .blas/unpacked .python-newest/bin/python
	$(INSTALL) test peers
	$(MAKE) --jobs 2 --output-sync slow-onnx-and-installs slow-others

# Two halves of about one length. Most of their time is one core's: compiling, and emulating.
slow-onnx-and-installs:
	$(BIN)/pytest -m slow tests/test_*.py tests/plugins/onnx

slow-others:
	$(BIN)/pytest -m slow --ignore-glob 'tests/test_*.py' --ignore tests/plugins/onnx

wheels:
	$(INSTALL)
	$(BIN)/pip wheel --no-deps --wheel-dir dist $(addprefix ./,$(dir $(PROJECTS)))

rvv-wheel:
	$(INSTALL)
	$(BIN)/pip wheel --no-deps --wheel-dir dist ./plugin-rvv

lint:
	$(INSTALL) lint test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tools/check_neutral.py

.emulators/unpacked: tools/make-emulators tools/debian.sh
	tools/make-emulators .emulators
	@touch $@

.windows/unpacked: tools/make-windows tools/debian.sh $(PROJECTS)
	tools/make-windows .windows
	@touch $@

.blas/unpacked: tools/make-blas tools/debian.sh
	tools/make-blas .blas
	@touch $@

.llama-cpp/unpacked: tools/make-llama-cpp
	tools/make-llama-cpp .llama-cpp
	@touch $@

.python-newest/bin/python:
	micromamba create --quiet --yes --prefix "$(CURDIR)/.python-newest" --channel conda-forge python=3.15
