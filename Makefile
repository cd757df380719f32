# The active Python serves if it has a CUDA build of PyTorch 2.11 or later. Otherwise everything goes into .venv.
PYTHON ?= python3
HAS_TORCH := $(shell $(PYTHON) -c "import torch; print(bool(torch.version.cuda) and torch.__version__ >= (2, 11))" 2>/dev/null)
ifeq ($(HAS_TORCH),True)
RUN := $(PYTHON)
else
ENVIRONMENT := .venv/installed
RUN := PATH="$(CURDIR)/.venv/bin:$$PATH" .venv/bin/python
endif

LIBRARY := torch_gemm/_C.abi3.so

.PHONY: build demo test model-test sanitize bench cuda-tools tools lint wheel-test clean always

build: $(LIBRARY)
	@$(RUN) -c "import tqdm" 2>/dev/null || $(RUN) -m pip install tqdm

demo: build
	$(RUN) -m examples.demo

test: build
	$(RUN) -c "import pytest, xdist, hypothesis, matplotlib, transformers" 2>/dev/null || \
	  $(RUN) -m pip install pytest pytest-xdist hypothesis matplotlib "transformers>=5"
	$(RUN) -m pytest -q -n auto --maxprocesses 12

# Downloads three small models from the Hugging Face hub.
model-test: build tools
	$(RUN) -m pytest -q -m pretrained

sanitize: build
	$(RUN) -m tests.sanitize

bench: build
	$(RUN) -m benchmarks.scoreboard
	$(RUN) -m benchmarks.overheads

# For the tests of Volta's kernels, and those that read machine code.
cuda-tools: $(ENVIRONMENT)
	test -d build/cuda-tools || $(RUN) -m pip install -q --target build/cuda-tools nvidia-cuda-nvrtc-cu12 nvidia-cuda-nvdisasm

tools: $(ENVIRONMENT)
	$(RUN) -m pip install -q -r .ci/requirements.txt

lint: tools
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(RUN) .ci/lint_cpp.py

wheel-test: tools
	$(RUN) .ci/wheel_test.py

clean:
	rm -rf build dist *.egg-info $(LIBRARY) torch_gemm/built_for.txt

$(LIBRARY): build/torch_version setup.py $(shell find csrc -type f)
	$(RUN) setup.py -q build_ext --inplace
	touch $@

# Its time changes only with the version, so that another PyTorch means another build.
build/torch_version: $(ENVIRONMENT) always
	@mkdir -p build
	@$(RUN) -c "import torch; print(torch.__version__)" > $@.new
	@cmp -s $@.new $@ || mv $@.new $@

.venv/installed: requirements-dev.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install -q -r $<
	touch $@
