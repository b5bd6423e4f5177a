PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: demo test lint bench chaos constraints

demo: $(INSTALLED)
	$(BIN)/python examples/digits/demo.py

test: $(INSTALLED)
	$(BIN)/python -m compileall -q client service workers tests/support
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.start_latency
	$(BIN)/python -m benchmarks.store_scale
	$(BIN)/python -m benchmarks.transfer_memory
	$(BIN)/python -m benchmarks.evaluation_speed
	$(BIN)/python -m benchmarks.evaluation_scale
	$(BIN)/python -m benchmarks.download_speed
	$(BIN)/python -m benchmarks.download_large
	$(BIN)/python -m benchmarks.download_memory
	$(BIN)/python -m benchmarks.analysis_speed
	$(BIN)/python -m benchmarks.analysis_sweep
	$(BIN)/python -m benchmarks.profiler_overhead
	$(BIN)/python -m benchmarks.soak
	$(BIN)/python -m benchmarks.submit_rate

chaos: $(INSTALLED)
	$(BIN)/python -m benchmarks.chaos $(ARGS)

# Pins what is in .venv now. torch picks its own CUDA libraries, which differ between platforms.
constraints:
	$(BIN)/pip freeze --exclude-editable | grep -viE '^(nvidia-|cuda-|triton)' > constraints.txt

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Muster needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[server,dev]'
	touch $@
