PYTHON ?= python3
BIN := .venv/bin

# On a machine with an NVIDIA GPU: make test EXTRAS=gpu,rtx,export,eval,train,ray,dev
EXTRAS ?= cpu,rtx,export,eval,train,ray,dev

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/mam-export --fp16 --out demo
	$(BIN)/python examples/sample_video.py demo/sample.mp4
	$(BIN)/mam-run demo/sample.mp4 --engine demo/model.onnx -o demo/overlay.mp4 --overwrite
	$(BIN)/mam-bench --engine demo/model.onnx --runs 5 --no-compile

test: .venv/installed
	$(BIN)/pytest -n 2 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@
