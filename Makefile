# Each target installs what it needs into $(VENV) and brings the kernel up to date.
#
#   make demo [WORDS="..."]    train a BiLSTM on a pronouncing dictionary, then stress some words
#   make test [ARGS="..."]     the tests and the examples in the docs; ARGS go to pytest
#   make test-peers            compare with other frameworks, on real trained models
#   make test-toolchain        compile for GPUs with NVRTC and XLA, and emulate under sanitizers
#   make bench [ARGS="..."]    race other frameworks; ARGS go to `python -m bench`
#   make bench-loops [ARGS=..] race loops under jseq.fuse against themselves
#   make bench-loop-peers      race seven of them against Numba and Dr.Jit
#   make bench-programs        race whole programs under jseq.enable(); ARGS names some
#   make gpu-test              test the kernel on an NVIDIA GPU, within eight minutes
#   make gpu-race              race it against cuDNN and Flax, within eight minutes
#   make lint                  ruff and mypy
#   make notebooks             run the notebooks; ARGS=--inplace saves their outputs
#   make kernel                only build the kernel
#   make python                print the Python that a new environment would take
#   make offline               all tests and the benchmark, with VENV=
#
# A new environment takes the newest Python on PATH or in pyenv, or PYTHON=... The targets that need
# PyTorch have .venv-torch, on Python 3.11. CUDA=12 or CUDA=13 also installs JAX for that CUDA.
# VENV= installs nothing, needs no network, and uses python3's own environment, or $(PYTHON)'s.

VENV ?= .venv
# Those that jaxlib has wheels for, in order of preference.
PYTHON_VERSIONS ?= 3.15 3.14 3.13 3.12 3.11
WORKERS ?= logical
# For gpu-test and gpu-race, from the start of the build: eight minutes, less the time to wind up.
GPU_SECONDS ?= 440

ifeq ($(VENV),)
PYTHON ?= python3
which_headers = -DJSEQ_XLA_HEADERS= \
	-DPython_EXECUTABLE="$$($(python) -c 'import sys; print(sys.executable)')"
python := $(PYTHON)
needs =
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
else
PYTHON ?= $(shell for v in $(PYTHON_VERSIONS); do \
	for p in python$$v "$${PYENV_ROOT:-$$HOME/.pyenv}"/versions/$$v.*/bin/python$$v; do \
		"$$p" -c 'import ensurepip, sys; print(sys.executable)' 2>/dev/null && exit; \
	done; done)
python := $(VENV)/bin/python
headers := build/oldest-jaxlib/jaxlib/include
which_headers := -DJSEQ_XLA_HEADERS="$(abspath $(headers))"
needs = $(addprefix $(VENV)/installed/,$(1) $(if $(CUDA),cuda$(CUDA)))
export PATH := $(abspath $(VENV))/bin:$(PATH)
endif

found_python = $(or $(PYTHON),$(error Found no Python $(PYTHON_VERSIONS): set PYTHON to one))
install := $(python) -m pip install --quiet --disable-pip-version-check
# Workers, and later runs, share their compiled programs. Most compile in milliseconds.
share_programs := JAX_COMPILATION_CACHE_DIR="$(CURDIR)/build/jax-cache" \
	JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0
has_xdist = $(shell $(python) -c "import xdist" 2>/dev/null && echo yes)
# Workers share the machine: none may take every core for BLAS, or all of a GPU's memory.
# The tests of one file share compiled programs, so they go to one worker.
# They start many interpreters, which should not each compile jseq's Python again.
pytest = env -u PYTHONDONTWRITEBYTECODE OPENBLAS_NUM_THREADS=1 XLA_PYTHON_CLIENT_PREALLOCATE=false \
	$(python) -m pytest \
	$(if $(has_xdist),--numprocesses=$(WORKERS) --maxprocesses=8 --dist=loadfile)

.PHONY: help demo test test-peers test-toolchain bench bench-loops bench-loop-peers bench-programs gpu-test gpu-race lint notebooks kernel python offline clean
.NOTPARALLEL:

help:
	@sed -n '/^$$/q; s/^# \{0,1\}//p' Makefile

demo: kernel $(call needs,demo)
	$(python) examples/stress.py $(WORDS)

test: kernel $(call needs,demo emulator test)
	$(share_programs) $(pytest) $(ARGS)

test-toolchain: kernel $(call needs,emulator test nvrtc cuda-plugin)
	$(pytest) --dist=worksteal tests/toolchain $(ARGS)

bench-loops: kernel $(call needs,bench-loops)
	$(python) -m bench.loops $(ARGS)

bench-loop-peers: kernel $(call needs,bench-loop-peers)
	$(python) -m bench.loops.peers $(ARGS)

bench-programs: kernel $(call needs,bench-loops)
	$(python) -m bench.programs $(ARGS)

# Starts the clock, builds, and stops if there is no GPU. In the same shell, $(seconds_left) follows.
start_on_gpu = end=$$(($$(date +%s) + $(GPU_SECONDS))); \
	$(MAKE) --no-print-directory kernel && $(python) -c 'import jax; jax.devices("cuda")' || exit
seconds_left = $$(left=$$((end - $$(date +%s))); echo $$((left > 1 ? left : 1)))

# On SIGINT pytest still reports its failures. Without --foreground it would get a second one.
# The tests run even if the self-check fails.
gpu-test: $(call needs,kernel demo test) $(headers)
	$(start_on_gpu); timeout 90 $(python) -m jseq; status=$$?; \
		$(share_programs) \
		timeout --foreground --signal=INT --kill-after=30 $(seconds_left) \
		$(pytest) --dist=worksteal -q -m gpu --results=build/gpu-tests.log $(ARGS) && exit $$status

torch_targets := test-peers bench gpu-race
$(torch_targets): PYTHON_VERSIONS := 3.11
ifeq ($(origin VENV),file)
$(torch_targets):
	@$(MAKE) --no-print-directory $@ VENV=.venv-torch
else
test-peers: kernel $(call needs,demo emulator test peers)
	$(pytest) tests/peers \
		'tests/release/test_manual.py::test_examples_run[docs/conversion.md]' \
		'tests/release/test_manual.py::test_examples_run[docs/migration.md]' \
		'tests/release/test_manual.py::test_examples_run[docs/serving.md]' \
		tests/api/test_long_sequences.py::test_error_is_at_most_twice_pytorchs $(ARGS)

bench: kernel $(call needs,demo bench openvino)
	$(python) -m bench $(ARGS)

# PyTorch brings CUDA 13's libraries, which would overwrite those of CUDA 12.
gpu-race: $(call needs,kernel demo test $(if $(filter 12,$(CUDA)),,torch)) $(headers)
	$(start_on_gpu); $(python) -m bench --accelerator --deadline $(seconds_left) \
		--out build/bench/gpu 'cudnn-*' 'flax-*' $(ARGS)
endif

lint: $(call needs,test lint)
	$(python) -m ruff check .
	$(python) -m ruff format --check .
	$(python) -m mypy

notebooks: kernel $(call needs,demo notebooks g2p-en)
	$(python) -m jupyter execute $(ARGS) notebooks/*.ipynb

kernel: $(call needs,kernel) $(headers)
	@cmake -S . -B build/library --log-level=WARNING -DCMAKE_TARGET_MESSAGES=OFF \
		$(which_headers) >/dev/null
	@MAKEFLAGS=--silent cmake --build build/library --parallel 4
	@cmake --install build/library --prefix . >/dev/null

python:
	@echo '$(found_python)'

offline:
	$(MAKE) test VENV= ARGS=--continue-on-collection-errors; status=$$?; \
		$(MAKE) bench VENV= && exit $$status

clean:
	rm -rf build jseq/_src/backends/libjseq.so

ifneq ($(VENV),)
$(python):
	@$(found_python) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jseq needs Python 3.11 or later: name one with make PYTHON=...")'
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(VENV)/installed: | $(python)
	@$(python) -c 'import os, site; print(os.getcwd(), file=open(site.getsitepackages()[0] + "/jseq_checkout.pth", "w"))'
	@mkdir -p $@

$(VENV)/installed/pip: | $(VENV)/installed
	@$(install) 'pip>=25.1' # The first with --group.
	@touch $@

# XLA takes handlers built on older headers, never newer, and every environment loads one kernel.
$(headers): pyproject.toml | $(VENV)/installed/pip
	@echo "Installing the oldest jaxlib's headers into build"
	@$(install) --group headers --no-deps --no-compile --upgrade --python-version 3.11 \
		--target build/oldest-jaxlib
	@touch $@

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

# One of pyproject.toml's groups. PINS adds requirements.
$(VENV)/installed/%: pyproject.toml | $(VENV)/installed/pip
	@echo "Installing the $* packages into $(VENV)"
	@$(install) --group $* $(PINS)
	@touch $@
endif
