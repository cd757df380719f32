# The active Python serves if it has a CUDA build of PyTorch 2.11 or later. Otherwise everything goes into .venv.
# 2.11.0a0, as NVIDIA's containers have it, comes before 2.11 but after 2.11.dev0.
PYTHON ?= python3
HAS_TORCH := $(shell $(PYTHON) -c "import torch; print(bool(torch.version.cuda) and torch.__version__ >= '2.11.dev0')" 2>/dev/null)
ifeq ($(HAS_TORCH),True)
RUN := $(PYTHON)
else
ENVIRONMENT := .venv/installed
RUN := PATH="$(CURDIR)/.venv/bin:$$PATH" .venv/bin/python
endif

LIBRARY := torch_gemm/_C.abi3.so
PYTEST := $(RUN) -m pytest -q -n auto --maxprocesses 12
# The NVRTC of PyTorch's cu128 wheels, which compiles for Volta and is the least forgiving with wgmma.
CUDA_TOOLS := nvidia-cuda-nvrtc-cu12==12.8.93 nvidia-cuda-nvdisasm==13.5.76
VLLM_RELEASES := 0.26.0 0.36.0
RIVALS := build/rivals.tar.xz

.PHONY: build demo test python-3.12-test exhaustive-test test-tools vllm-test model-test sanitize bench rivals cuda-tools tools lint wheel-test clean always

build: $(LIBRARY)
	@$(RUN) -c "import tqdm" 2>/dev/null || $(RUN) -m pip install tqdm

demo: build
	$(RUN) -m examples.demo

test: build test-tools
	$(PYTEST) -m "not pretrained and not exhaustive"

# The library serves every Python. PYENV_VERSION matters only under pyenv.
python-3.12-test: build
	test -d build/python3.12 || PYENV_VERSION=3.12 python3.12 -m venv build/python3.12
	build/python3.12/bin/python -m pip install -q -r requirements-dev.txt
	PATH="$(CURDIR)/build/python3.12/bin:$$PATH" python -m pytest -q -n auto --maxprocesses 12 -m "not pretrained and not exhaustive"

# What `test` leaves out, to be quick.
exhaustive-test: build test-tools
	$(PYTEST) -m "not pretrained and exhaustive"

test-tools: $(ENVIRONMENT)
	$(RUN) -c "import pytest, xdist, hypothesis, matplotlib, scipy, transformers" 2>/dev/null || \
	  $(RUN) -m pip install pytest pytest-xdist hypothesis matplotlib scipy "transformers>=5"

# Each release of vLLM brings its own PyTorch, so tgemm is installed beside it from an sdist, as a user would.
vllm-test: build tools
	$(RUN) -m tests.integrations.vllm.checkpoints build/checkpoints
	$(RUN) .ci/vllm_test.py $(VLLM_RELEASES)

# Downloads three small models from the Hugging Face hub.
model-test: build tools
	$(RUN) -m pytest -q -m pretrained

sanitize: build
	$(RUN) -m tests.sanitize

# The rivals take part once `make rivals` has fetched them.
bench: build $(if $(wildcard $(RIVALS)),build/rivals)
	$(RUN) -m benchmarks.scoreboard --jobs $(shell nproc) $(if $(wildcard $(RIVALS)),--rivals build/rivals)
	$(RUN) -m benchmarks.overheads

rivals: $(RIVALS)

# For the tests of Volta's kernels, of an older compiler, and those that read machine code.
cuda-tools: $(ENVIRONMENT)
	grep -qsxF "$(CUDA_TOOLS)" build/cuda-tools/pins || { rm -rf build/cuda-tools && \
	  $(RUN) -m pip install -q --target build/cuda-tools $(CUDA_TOOLS) && echo "$(CUDA_TOOLS)" > build/cuda-tools/pins; }

tools: $(ENVIRONMENT)
	$(RUN) -m pip install -q -r .ci/requirements.txt
	$(RUN) -m pip install -q --no-deps -r .ci/requirements-no-deps.txt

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

$(RIVALS): benchmarks/rivals/fetch.py | $(ENVIRONMENT)
	$(RUN) -m benchmarks.rivals.fetch $@

build/rivals: $(RIVALS)
	rm -rf $@ && mkdir $@ && tar -C $@ -xf $< && touch $@

# Its time changes only with the version, so that another PyTorch means another build.
build/torch_version: $(ENVIRONMENT) always
	@mkdir -p build
	@$(RUN) -c "import torch; print(torch.__version__)" > $@.new
	@cmp -s $@.new $@ || mv $@.new $@

.venv/installed: requirements-dev.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install -q -r $<
	touch $@
