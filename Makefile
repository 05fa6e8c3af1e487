PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint docs bench

demo: $(VENV)/.installed
	$(BIN)/lesion demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@# These two must see flows/ and tasks/ under the names that they are installed as.
	@mkdir -p build/typed && ln -sfn ../../flows build/typed/lesion_flows && ln -sfn ../../tasks build/typed/lesion_tasks
	MYPYPATH=build/typed $(BIN)/mypy -p lesion_core -p lesion_tasks -p lesion_flows -p lesionflow
	PYTHONPATH=build/typed $(BIN)/lint-imports --no-cache

docs: $(VENV)/.installed
	$(BIN)/python docs/make_reference.py

# make bench IMAGES=folder-of-1000-images [MASKS=their-expert-masks]
bench: $(VENV)/.installed-bench
	@test -n "$(IMAGES)" || { echo "Give IMAGES=FOLDER, with 1,000 images or more."; exit 2; }
	$(BIN)/python benchmarks/extraction.py "$(IMAGES)"
	$(if $(MASKS),$(BIN)/python benchmarks/segmentation.py "$(IMAGES)" "$(MASKS)")

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[$*]"
	touch $@ $(VENV)/.installed
