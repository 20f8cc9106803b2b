PYTHON ?= python3
BIN := .venv/bin
GPU_BENCHMARK := $(BIN)/python scripts/benchmark.py --device cuda --rounds 3

.PHONY: demo test docs tutorial tutorial-outputs gpu install

demo: install
	$(BIN)/ddpm-hf train --output-dir runs/demo --max-steps 1500 --max-minutes 4 --resume
	$(BIN)/ddpm-hf sample runs/demo --num-images 64 --output-dir runs/demo/samples --overwrite
	@echo "Look at runs/demo/samples/grid.png. If the run stopped short of 1500 steps, make demo trains it further."
	@echo "Load the model in $(BIN)/python with:"
	@echo "  from diffusers import DiffusionPipeline"
	@echo "  pipe = DiffusionPipeline.from_pretrained(\"runs/demo\")"

test: docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest

docs: install
	rm -rf build/pages
	mkdir -p build/pages
	cp -r README.md CHANGELOG.md docs model_cards build/pages
	$(BIN)/jupyter nbconvert --to markdown build/pages/docs/tutorial.ipynb
	sed -i.bak 's/tutorial.ipynb/tutorial.md/' build/pages/*.md && rm build/pages/*.bak
	$(BIN)/zensical build --clean --strict
	@echo "Open build/site/index.html"

tutorial: install
	$(BIN)/pip install --quiet jupyterlab ipywidgets
	$(BIN)/jupyter lab docs/tutorial.ipynb

# Runs the notebook, and keeps its new outputs.
tutorial-outputs: install
	rm -rf docs/runs/tutorial
	PYTHONWARNINGS=ignore:IProgress $(BIN)/jupyter nbconvert --execute --inplace \
		--ExecutePreprocessor.record_timing=False docs/tutorial.ipynb
	$(BIN)/jupyter nbconvert --inplace --coalesce-streams docs/tutorial.ipynb

gpu: SHELL := bash
gpu: .SHELLFLAGS := -o pipefail -c
gpu: install
	mkdir -p runs
	$(GPU_BENCHMARK) --only training --batch-size 128 --steps 30 | tee runs/gpu.md
	$(GPU_BENCHMARK) --only sampling --batch-size 256 --steps 50 | tee -a runs/gpu.md
	$(BIN)/pytest -m gpu --numprocesses 0

install: .venv/installed

.venv/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[test]"
	touch $@
