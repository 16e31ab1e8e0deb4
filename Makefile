PYTHON ?= python3
BIN := .venv/bin

# On a machine with an NVIDIA GPU: make test EXTRAS=gpu,export,eval,train,ray,dev
EXTRAS ?= cpu,rtx,export,eval,train,ray,dev

# `make gpu` runs one pip install for each of these words. TensorRT is separate, because it comes from NVIDIA's index.
GPU_EXTRAS ?= gpu,export,dev tensorrt

# These are JetPack 6's TensorRT, the last release of TensorRT 10, and a release of TensorRT 11.
TENSORRT_VERSIONS := 10.3.0 10.16.1.11 11.4.0.106

PACKAGES := runtime mamnet calibration export benchmarks

.PHONY: demo test lint dependencies gpu bindings

demo: .venv/installed
	mkdir -p demo
	$(BIN)/python examples/sample_video.py demo/sample.mp4
	set -e; for weights in lite starter; do \
	  $(BIN)/mam-export --ckpt $$weights --fp16 --out demo/$$weights; \
	  $(BIN)/mam-run demo/sample.mp4 --engine demo/$$weights/model.onnx -o demo/$$weights/overlay.mp4 --overwrite; \
	  $(BIN)/mam-bench --engine demo/$$weights/model.onnx --runs 5 --no-compile; \
	done

# The tests start hundreds of processes. Where Python may not write bytecode, each would compile the source again.
test: .venv/installed
	$(BIN)/python -m compileall -q $(PACKAGES) tools
	$(BIN)/pytest -n 2 --dist worksteal

lint: .venv/installed dependencies
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Check that every import is declared and every declared package is used: first for what we ship, then with the tests.
# deptry reads neither setup.cfg nor calls of require("module"), so both are first rewritten in forms that it does read.
dependencies: .venv/installed
	mkdir -p build/deptry
	sed -n '/^install_requires/,/^$$/p; /^\[options.extras_require/,/^dev =/p' setup.cfg | grep '^ \+[a-z]' >build/deptry/requirements.txt
	sed -n '/^dev =/,/^$$/p' setup.cfg | grep '^ \+[a-z]' >build/deptry/dev.txt
	grep -rhoE --include='*.py' '\brequire\("\w+' $(PACKAGES) | sed 's/require("/import /' >build/deptry/required.py
	$(BIN)/deptry $(PACKAGES) build/deptry
	$(BIN)/deptry $(PACKAGES) build/deptry examples tests tools --requirements-files build/deptry/requirements.txt,build/deptry/dev.txt

# The GPU tests get a separate environment, because ONNX Runtime's builds for CPUs and GPUs overwrite each other.
gpu:
	$(PYTHON) -m venv .venv/gpu
	.venv/gpu/bin/python -m tools.gpu_suite --install $(GPU_EXTRAS) $(if $(FRAMES),--frames "$(FRAMES)") $(GPU_OPTIONS)

# Install TensorRT's Python bindings without its libraries, for tests/test_tensorrt_names.py.
bindings: $(TENSORRT_VERSIONS:%=.venv/tensorrt-bindings/%)

.venv/tensorrt-bindings/%: | .venv/installed
	$(BIN)/pip install --quiet --no-deps --no-compile --only-binary :all: --target $@ tensorrt-cu12-bindings==$*

.venv/installed: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@
