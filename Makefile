# Each target installs what it needs into $(VENV) and brings the kernel up to date.
#
#   make demo [WORDS="..."]    train a BiLSTM on a pronouncing dictionary, then stress some words
#   make test [ARGS="..."]     the tests and the examples in the docs; ARGS go to pytest
#   make test-peers            compare with other frameworks, on real trained models
#   make test-toolchain        compile for GPUs with NVRTC and XLA, and emulate under sanitizers
#   make bench [ARGS="..."]    race other frameworks; ARGS go to `python -m bench`
#   make bench-loops [ARGS=..] race loops under jseq.fuse against themselves
#   make gpu-test              test the kernel on an NVIDIA GPU, within eight minutes
#   make gpu-race              race it against cuDNN and Flax, within eight minutes
#   make lint                  ruff and mypy
#   make notebooks             run the notebooks; ARGS=--inplace saves their outputs
#   make kernel                only build the kernel
#   make offline               all tests and the benchmark, with VENV=
#
# CUDA=12 or CUDA=13 also installs JAX for that CUDA. VENV= installs nothing, needs no network, and
# uses $(PYTHON)'s own environment.

PYTHON ?= python3
VENV ?= .venv
WORKERS ?= logical
# For gpu-test and gpu-race, from the start of the build: eight minutes, less the time to wind up.
GPU_SECONDS ?= 440

ifeq ($(VENV),)
python := $(PYTHON)
needs =
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
else
python := $(VENV)/bin/python
needs = $(addprefix $(VENV)/installed/,$(1) $(if $(CUDA),cuda$(CUDA)))
export PATH := $(abspath $(VENV))/bin:$(PATH)
endif

install := $(python) -m pip install --quiet --disable-pip-version-check
has_xdist = $(shell $(python) -c "import xdist" 2>/dev/null && echo yes)
# Workers share the machine: none may take every core for BLAS, or all of a GPU's memory.
# The tests of one file share compiled programs, so they go to one worker.
# They start many interpreters, which should not each compile jseq's Python again.
pytest = env -u PYTHONDONTWRITEBYTECODE OPENBLAS_NUM_THREADS=1 XLA_PYTHON_CLIENT_PREALLOCATE=false \
	$(python) -m pytest \
	$(if $(has_xdist),--numprocesses=$(WORKERS) --maxprocesses=8 --dist=loadfile)

.PHONY: help demo test test-peers test-toolchain bench bench-loops gpu-test gpu-race lint notebooks kernel offline clean
.NOTPARALLEL:

help:
	@sed -n '/^$$/q; s/^# \{0,1\}//p' Makefile

demo: kernel $(call needs,demo)
	$(python) examples/stress.py $(WORDS)

test: kernel $(call needs,demo emulator test)
	$(pytest) $(ARGS)

test-peers: kernel $(call needs,demo emulator test peers)
	$(pytest) tests/peers \
		'tests/release/test_manual.py::test_examples_run[docs/conversion.md]' \
		'tests/release/test_manual.py::test_examples_run[docs/fuse.md]' \
		'tests/release/test_manual.py::test_examples_run[docs/migration.md]' \
		'tests/release/test_manual.py::test_examples_run[docs/serving.md]' \
		tests/api/test_long_sequences.py::test_error_is_at_most_twice_pytorchs $(ARGS)

test-toolchain: kernel $(call needs,emulator test nvrtc cuda-plugin)
	$(pytest) --dist=worksteal tests/toolchain $(ARGS)

bench: kernel $(call needs,demo bench openvino)
	$(python) -m bench $(ARGS)

bench-loops: kernel $(call needs,bench-loops)
	$(python) -m bench.loops $(ARGS)

# Starts the clock, builds, and stops if there is no GPU. In the same shell, $(seconds_left) follows.
start_on_gpu = end=$$(($$(date +%s) + $(GPU_SECONDS))); \
	$(MAKE) --no-print-directory kernel && $(python) -c 'import jax; jax.devices("cuda")' || exit
seconds_left = $$(left=$$((end - $$(date +%s))); echo $$((left > 1 ? left : 1)))

# On SIGINT pytest still reports its failures. Without --foreground it would get a second one.
# The workers share their compiled programs. The tests run even if the self-check fails.
gpu-test: $(call needs,kernel demo test)
	$(start_on_gpu); timeout 90 $(python) -m jseq; status=$$?; \
		JAX_COMPILATION_CACHE_DIR=build/jax-cache \
		timeout --foreground --signal=INT --kill-after=30 $(seconds_left) \
		$(pytest) --dist=worksteal -q -m gpu --results=build/gpu-tests.log $(ARGS) && exit $$status

# PyTorch brings CUDA 13's libraries, which would overwrite those of CUDA 12.
gpu-race: $(call needs,kernel demo test $(if $(filter 12,$(CUDA)),,torch))
	$(start_on_gpu); $(python) -m bench --accelerator --deadline $(seconds_left) \
		--out build/bench/gpu 'cudnn-*' 'flax-*' $(ARGS)

lint: $(call needs,test lint)
	$(python) -m ruff check .
	$(python) -m ruff format --check .
	$(python) -m mypy

notebooks: kernel $(call needs,demo notebooks g2p-en)
	$(python) -m jupyter execute $(ARGS) notebooks/*.ipynb

kernel: $(call needs,kernel)
	@cmake -S . -B build/library --log-level=WARNING -DCMAKE_TARGET_MESSAGES=OFF \
		-DPython_EXECUTABLE="$$($(python) -c 'import sys; print(sys.executable)')" >/dev/null
	@MAKEFLAGS=--silent cmake --build build/library --parallel 4
	@cmake --install build/library --prefix . >/dev/null

offline:
	$(MAKE) test VENV= ARGS=--continue-on-collection-errors; status=$$?; \
		$(MAKE) bench VENV= && exit $$status

clean:
	rm -rf build jseq/_src/backends/libjseq.so

ifneq ($(VENV),)
$(python):
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jseq needs Python 3.11 or later: name one with make PYTHON=...")'
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(VENV)/installed: | $(python)
	@$(python) -c 'import os, site; print(os.getcwd(), file=open(site.getsitepackages()[0] + "/jseq_checkout.pth", "w"))'
	@mkdir -p $@

# Without their requirements: OpenVINO's is a telemetry client, and g2p-en's network needs none.
$(VENV)/installed/openvino: requirement := openvino
$(VENV)/installed/g2p-en: requirement := g2p-en==2.1.0
$(VENV)/installed/openvino $(VENV)/installed/g2p-en: | $(VENV)/installed
	$(install) --no-deps $(requirement)
	@touch $@

# XLA's compiler for GPUs. It is kept off the path, or JAX would look for a GPU at every start.
$(VENV)/installed/cuda-plugin: $(VENV)/installed/kernel
	version=$$($(python) -c 'import jaxlib; print(jaxlib.__version__)'); \
		$(install) --no-deps --no-compile --upgrade --target $(VENV)/cuda-plugin \
			jax-cuda13-plugin==$$version jax-cuda13-pjrt==$$version \
			'nvidia-cuda-nvcc==13.*' 'nvidia-nvvm==13.*'
	@touch $@

# jseq's own dependencies and one of pyproject.toml's groups. PINS adds requirements.
$(VENV)/installed/%: pyproject.toml | $(VENV)/installed
	@echo "Installing the $* packages into $(VENV)"
	@$(python) -c 'import tomllib; p = tomllib.load(open("$<", "rb")); print(*p["project"]["dependencies"], *p["dependency-groups"]["$*"], sep="\n")' >$@.txt
	@$(install) --requirement $@.txt $(PINS)
	@mv $@.txt $@
endif
