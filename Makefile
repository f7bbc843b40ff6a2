# Each target sets up .venv by itself. To use an interpreter that already has what is needed,
# and install nothing:  make test PYTHON=python3
ifeq ($(origin PYTHON),undefined)
PYTHON := .venv/bin/python
SETUP := .venv/.installed
ENGINES_PYTHON := .venv-engines/bin/python
ENGINES_SETUP := .venv-engines/.installed
else
ENGINES_PYTHON := $(PYTHON)
endif

# With a GPU: CuPy and NCCL for the driver's CUDA version. Without: NCCL and NVRTC, for the tests to compile with.
# That NVRTC is the one that torch's CUDA 13.0 builds bring, since the tests check its machine code.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\(1[23]\)\..*/cu\1/p' | head -n 1)
ifneq ($(CUDA),)
INSTALL := '.[dev,hf,fp8,plot,$(CUDA)]'
else
INSTALL := '.[dev,hf,fp8,plot]' nvidia-nccl-cu13 'nvidia-cuda-nvrtc==13.0.*'
endif

JOBS ?= 2

.PHONY: bench test quick stress engines lint

bench: $(SETUP)
	$(PYTHON) -m pynccl_lite bench $(ARGS)

test: $(SETUP)
	$(PYTHON) -m pytest --numprocesses $(JOBS) --dist loadfile $(ARGS)

# The core alone: with a GPU its quicker GPU tests, and without one all its others.
quick: $(SETUP)
	$(PYTHON) -m pytest --numprocesses $(JOBS) --dist loadfile $(if $(CUDA),-m 'gpu and not slow') \
		tests/comm tests/cluster/test_rendezvous.py tests/fuzz/test_control_channel.py tests/test_timing.py $(ARGS)

# Too slow for CI. The fuzz tests run here too, unseeded and with many more examples.
stress: $(SETUP)
	$(PYTHON) -m pytest tests/stress tests/fuzz -o python_files='stress_*.py test_*.py' -o timeout=1800 \
		--hypothesis-profile=stress $(ARGS)

# With the real classes of vLLM and SGLang, which get an environment of their own.
engines: $(ENGINES_SETUP)
	$(ENGINES_PYTHON) -m pytest tests/engines -o python_files='engine_*.py' $(ARGS)

lint: $(SETUP)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c 'from importlinter.cli import lint_imports_command as main; main()'

.venv/.installed: setup.py constraints.txt
	python3 -m venv .venv
	@if [ "$(CUDA)" = cu12 ] && ! $(PYTHON) -c 'import torch; assert torch.version.cuda[:2] == "12"' 2>/dev/null; then \
		echo "The driver is for CUDA 12, and torch's default build for CUDA 13."; \
		echo "Install a CUDA 12 build of $$(cat constraints.txt) with .venv/bin/pip, and run make again."; exit 1; fi
	$(PYTHON) -m pip install --quiet --constraint constraints.txt --editable $(INSTALL)
	touch $@

# The engines come without their dependencies, which are several GB and two other versions of torch.
.venv-engines/.installed: setup.py constraints.txt tests/engines/requirements.txt
	python3 -m venv .venv-engines
	$(ENGINES_PYTHON) -m pip install --quiet --no-warn-conflicts --constraint constraints.txt --editable '.[dev]' \
		--requirement tests/engines/requirements.txt
	$(ENGINES_PYTHON) -m pip install --quiet --no-deps --no-compile vllm==0.35.0 sglang==1.0.1
	touch $@
