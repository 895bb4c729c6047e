PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
READY := .venv/.ready

# These reach the shell as variables, so a directory name is never read as a command.
export CORPUS PROFILE ONLY

.PHONY: install run lab test lint bench gpu wheel figures pretrained api pins

run: $(READY)
	$(BIN)/sercore run $(if $(CORPUS),--corpus "$$CORPUS") $(if $(PROFILE),--profile "$$PROFILE")

install: $(READY)

lab: $(READY)
	$(BIN)/jupyter lab --MappingKernelManager.transport_encryption=auto notebooks

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/python -m benchmarks $$ONLY

# The device tests, notebooks 03 and 05, and the GPU benchmarks, with a record in runs/.
gpu: $(READY)
	$(BIN)/python scripts/check_gpu.py $(if $(RANDOM_WEIGHTS),--random-weights)

# Builds dist/*.whl, and puts it to work in a clean environment outside the checkout.
wheel: $(READY)
	$(BIN)/python scripts/check_wheel.py

# Rewrites the committed notebook outputs and figures/.
figures: $(READY)
	$(BIN)/python scripts/refresh_figures.py $$ONLY

# Trains sercore/pretrained again, on CREMA-D and EmoDB.
pretrained: $(READY)
	$(BIN)/python scripts/build_pretrained.py

# Rewrites docs/api.md from the docstrings.
api: $(READY)
	$(BIN)/python scripts/write_api_reference.py

# Rewrites constraints.txt with the latest releases that pyproject.toml allows.
pins: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --upgrade --all-extras --no-annotate \
		--custom-compile-command "make pins" pyproject.toml --output-file constraints.txt

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

$(READY): pyproject.toml constraints.txt | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python \
		--constraint constraints.txt --editable ".[test]"
	touch $@
