# Each target sets up what it needs.
#   PYTHON           the interpreter for new environments: 3.10 or newer
#   TORCH_PIP_FLAGS  extra pip flags for torch alone, such as the --index-url of PyTorch's CPU builds
#   ARGS             passed on to pytest or to the benchmarks
PYTHON ?= python3
TORCH_PIP_FLAGS ?=
ARGS ?=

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

.PHONY: demo test test-fast test-wide test-compiled lint sweep architectures bench matrix stacks setup
.PRECIOUS: $(RELEASES)/%/.installed $(STACK_HOME)/%/.installed

demo: $(DEMO)/.installed
	$(DEMO)/bin/shardwright export examples/tiny-run build/demo --force
	@ls -l build/demo

test: setup
	$(DEV)/bin/python -m pytest -n 2 $(ARGS)

test-fast: setup
	$(DEV)/bin/python -m pytest -n 2 --no-torch $(ARGS)

test-wide: setup
	$(DEV)/bin/python -m pytest -n 2 -m wide $(ARGS)

# It needs g++, ninja and libaio's headers.
test-compiled: setup
	PATH="$(abspath $(DEV))/bin:$$PATH" SHARDWRIGHT_TEST_COMPILED=1 $(DEV)/bin/python -m pytest tests/live/test_compiled.py $(ARGS)

lint: setup
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy src
	$(DEV)/bin/lint-imports

sweep: setup
	HF_HUB_OFFLINE=1 DS_ACCELERATOR=cpu $(DEV)/bin/python -m tools.sweep $(ARGS)

architectures: setup
	HF_HUB_OFFLINE=1 $(DEV)/bin/python -m tools.architectures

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
		PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(DEV)/bin/python -m pytest -p xdist -n 2 $(MATRIX_TESTS) $(ARGS)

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
