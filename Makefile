# Every target sets up a virtual environment of its own first.
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install demo test lint docs

install: $(VENV)/.installed

demo: install
	$(BIN)/python tools/train.py configs/ccpe/demo.py

test: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=logical --maxprocesses=4 --dist=loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: install
	$(BIN)/mkdocs build

# mmcv-lite's own requirements would replace the headless OpenCV with one that needs libGL.
$(VENV)/.installed: pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable ".[dev]"
	$(BIN)/python -m pip install --no-deps "mmcv-lite>=2.0"
	touch $@
