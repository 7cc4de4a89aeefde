PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install demo test launch-check page-check card-check census lint gpu-check

install: $(VENV)/.installed

# The product alone, and then with the tools for working on it.
$(VENV)/.product: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed: $(VENV)/.product
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: $(VENV)/.product
	$(BIN)/python examples/draw_clip.py build/demo.mp4
	$(BIN)/tpinfer build/demo.mp4 --prompt 'What is in this video?'

# The two workers share the cores, so idle threads must sleep and not spin.
test: install
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadfile $(or $(TESTS),--ignore tests/card --ignore tests/launch --ignore tests/page --ignore tests/census)

launch-check: install
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadfile tests/launch

page-check: install
	OMP_WAIT_POLICY=passive $(BIN)/pytest tests/page

card-check: install
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 tests/card

census: install
	OMP_WAIT_POLICY=passive $(BIN)/pytest --timeout 1800 tests/census

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck .ci/run launch/* slurm/*

gpu-check: install
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)
