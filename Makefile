# Each target sets up what it needs.
#   PYTHON           the interpreter for new environments: 3.10 or newer
#   TORCH_PIP_FLAGS  extra pip flags for torch alone, such as the --index-url of PyTorch's CPU builds
#   ARGS             passed on to pytest or to the benchmarks
#   DEVICE           for gpu-test and gpu-bench: cuda, or cpu to rehearse them
PYTHON ?= python3
TORCH_PIP_FLAGS ?=
ARGS ?=
DEVICE ?= cuda

DEV := .venv
DEMO := .venv-demo

# Other releases for `make matrix`, each a folder of packages that goes in front of the development environment's.
RELEASES := build/releases
deepspeed-0.16 := deepspeed==0.16.9
deepspeed-0.18 := deepspeed==0.18.9
deepspeed-newest := deepspeed
torch-newest := torch
transformers-4 := transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2 peft==0.18.0 diffusers==0.35.2
MATRIX ?= deepspeed-0.16+transformers-4 deepspeed-0.18+transformers-5 deepspeed-0.20+transformers-4 \
	deepspeed-newest+torch-newest
MATRIX_TESTS ?= tests/live/training/test_saving.py tests/live/training/test_saving_background.py tests/live/training/test_saving_signals.py \
	tests/live/training/test_saving_parallel.py tests/live/training/test_resume.py tests/live/training/test_resume_layouts.py \
	tests/live/commands/test_reshard.py tests/live/training/test_final_model.py tests/live/monitor/test_hangs.py \
	tests/live/training/test_resume_like_stock.py

# Training stacks for `make stacks`, each with the packages that it wants in place of the development environment's.
STACK_HOME := build/stacks
trl := trl==1.20.0
llamafactory := llamafactory==0.9.5 kernels~=0.12.0
STACKS ?= trl llamafactory
site = $$($(1)/bin/python -c "import sysconfig; print(sysconfig.get_path('purelib'))")

# The gpu- targets use PYTHON's own torch, transformers, Accelerate, Lightning, PEFT and pytest. The kit has the rest.
GPU_KIT ?= build/gpu-kit
GPU_HOME := $(abspath build/gpu)
GPU_PYTHON_VERSION ?= 3.12
pinned = $(shell grep '^$(1)==' requirements-dev.txt)
KIT_PACKAGES = click hjson msgspec rich zlib-ng zstandard einops msgpack ninja pydantic execnet \
	$(foreach name,cloudpickle hypothesis py-cpuinfo,$(call pinned,$(name)))
KIT_DOWNLOAD = $(PYTHON) -m pip download --quiet --dest $(GPU_KIT) --only-binary :all: --python-version $(GPU_PYTHON_VERSION) \
	$(foreach glibc,2014 _2_17 _2_28,--platform manylinux$(glibc)_x86_64)
WITH_KIT = SHARDWRIGHT_TEST_DEVICE=$(DEVICE) DS_ACCELERATOR=$(DEVICE) TORCH_EXTENSIONS_DIR=$(GPU_HOME)/operators \
	PYTHONPATH=$(abspath src):$(GPU_HOME)/site PATH="$(GPU_HOME)/site/bin:$$PATH" $(PYTHON)
GPU_TESTS ?= tests/live/test_accelerated.py tests/live/training/test_saving_buffers.py \
	tests/live/training/test_resume_devices.py tests/live/training/test_resume.py \
	tests/live/training/test_final_model.py::test_elements_are_cast_on_their_way_from_the_device \
	tests/live/training/test_saving.py::test_trainers_gathered_weights_are_part_of_the_commit \
	tests/live/test_selftest.py::test_with_the_users_config_on_private_disks
GPU_WORKERS ?= $(if $(filter cpu,$(DEVICE)),2,4)

.PHONY: demo test test-fast test-slow test-wide test-compiled test-mics test-cluster lint sweep architectures bench matrix stacks
.PHONY: setup gpu-kit gpu-test gpu-bench
.PRECIOUS: $(RELEASES)/%/.installed $(STACK_HOME)/%/.installed

demo: $(DEMO)/.installed
	$(DEMO)/bin/shardwright export examples/tiny-run build/demo --force
	@ls -l build/demo

test: setup
	$(DEV)/bin/python -m pytest -n 2 $(ARGS)

test-fast: setup
	$(DEV)/bin/python -m pytest -n 2 --no-torch $(ARGS)

test-slow: setup
	$(DEV)/bin/python -m pytest -n 2 -m "slow and not wide" $(ARGS)

test-wide: setup
	$(DEV)/bin/python -m pytest -n 2 -m wide $(ARGS)

# It needs g++, ninja and libaio's headers.
test-compiled: setup
	PATH="$(abspath $(DEV))/bin:$$PATH" SHARDWRIGHT_TEST_COMPILED=1 $(DEV)/bin/python -m pytest \
		tests/live/test_compiled.py tests/live/test_accelerated.py $(ARGS)

# Later releases of DeepSpeed have no MiCS.
test-mics:
	$(MAKE) matrix MATRIX="deepspeed-0.16 deepspeed-0.18" MATRIX_TESTS=tests/live/training/test_mics.py

# 16 ranks on four network namespaces. It needs root, iproute2 and 8 GB of memory.
test-cluster: setup
	SHARDWRIGHT_TEST_CLUSTER=1 $(DEV)/bin/python -m pytest tests/live/cluster/test_sixteen_ranks.py $(ARGS)

# DeepSpeed has no wheel. One that is built for the CPU holds no compiled code, and compiles for a GPU on first use.
gpu-kit:
	mkdir -p $(GPU_KIT) && rm -f $(GPU_KIT)/*.whl
	DS_ACCELERATOR=cpu $(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir $(GPU_KIT) $(call pinned,deepspeed)
	$(KIT_DOWNLOAD) $(KIT_PACKAGES)
	$(KIT_DOWNLOAD) --no-deps $(call pinned,pytest-xdist)
	@du -sh $(GPU_KIT)

gpu-test: $(GPU_HOME)/site/.installed
	SHARDWRIGHT_TEST_COMPILED=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(WITH_KIT) \
		-m pytest -p xdist -n $(GPU_WORKERS) -m "" -v $(GPU_TESTS) $(ARGS)

gpu-bench: $(GPU_HOME)/site/.installed
	$(WITH_KIT) -m benchmarks saving resuming final_model watching --stage 3 --no-chart \
		$(if $(filter cpu,$(DEVICE)),--layers 1 --repeats 1,--repeats 3) $(ARGS)

$(GPU_HOME)/site/.installed: $(wildcard $(GPU_KIT)/*.whl)
	$(if $^,,$(error $(GPU_KIT) has no wheels. Run `make gpu-kit` on a machine with a network, and copy that folder here))
	rm -rf $(@D)
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-compile --no-warn-conflicts --target $(@D) $^
	touch $@

lint: setup
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy src
	$(DEV)/bin/lint-imports

sweep: setup
	HF_HUB_OFFLINE=1 DS_ACCELERATOR=cpu $(DEV)/bin/python -m tools.sweep $(ARGS)

architectures: setup
	HF_HUB_OFFLINE=1 $(DEV)/bin/python -m tools.architectures
	HF_HUB_OFFLINE=1 $(DEV)/bin/python -m tools.tensor_plans

bench: setup
	$(DEV)/bin/python -m benchmarks $(ARGS)

matrix: $(addprefix matrix-,$(MATRIX))

stacks: $(addprefix stack-,$(STACKS))

stack-%: setup $(STACK_HOME)/%/.installed
	STACK=$* PYTHONPATH=$(call site,$(STACK_HOME)/$*) \
		PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(DEV)/bin/python -m pytest tests/stacks/test_stacks.py::test_$* $(ARGS)

.SECONDEXPANSION:
# pytest must not look for plug-ins: it would find those of the releases that are hidden.
matrix-%: setup $$(foreach release,$$(subst +, ,$$*),$(RELEASES)/$$(release)/.installed)
	PYTHONPATH=$(abspath $(RELEASES))/$(subst +,:$(abspath $(RELEASES))/,$*) \
		PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(DEV)/bin/python -m pytest -p xdist -n 2 -m "not wide" $(MATRIX_TESTS) $(ARGS)

setup: $(DEV)/.installed

# A release with no packages listed above is the development environment's own.
$(RELEASES)/%/.installed: | $(DEV)/.installed
	rm -rf $(@D) && mkdir -p $(@D)
	$(if $($*),DS_ACCELERATOR=cpu $(DEV)/bin/python -m pip install --quiet --target $(@D) $($*) \
		$(if $(filter torch-%,$*),$(TORCH_PIP_FLAGS),--no-deps))
	touch $@

# The compiled parts of torchvision and torchaudio may be built for CUDA, and training on text needs neither.
$(STACK_HOME)/%/.installed: | $(DEV)/.installed
	$(DEV)/bin/python -m venv --clear --without-pip $(@D)
	echo $(call site,$(DEV)) > $(call site,$(@D))/development.pth
	$(@D)/bin/python -m pip install --quiet --no-warn-conflicts $($*) $(shell grep '^torch==' requirements-dev.txt)
	cd $(call site,$(@D)) && rm -rf torchvision* torchaudio/lib/*.so
	touch $@

$(DEMO)/.installed: pyproject.toml
	test -x $(DEMO)/bin/pip || $(PYTHON) -m venv $(DEMO)
	$(DEMO)/bin/python -m pip install --quiet --editable .
	touch $@

$(DEV)/.installed: pyproject.toml requirements-dev.txt
	test -x $(DEV)/bin/pip || $(PYTHON) -m venv $(DEV)
	$(DEV)/bin/python -m pip install --quiet $(TORCH_PIP_FLAGS) $(shell grep '^torch==' requirements-dev.txt)
	$(DEV)/bin/python -m pip install --quiet --requirement requirements-dev.txt --editable .
	touch $@
