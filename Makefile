PYTHON ?= $(shell command -v python3.11 || echo python3)
BIN = .venv/bin
# One more than two cores have, since many tests wait for Slurm or for a stall. They are handed out singly,
# in the order that tests/conftest.py gives them.
WORKERS = -n 3 --dist load --maxschedchunk 1
# What vulture takes for dead code: names that only a library reads, and fields that are only stored or returned.
USED_UNSEEN = activation_memory_budget,argument_default,encode_special_tokens,find_spec,handleError,model_config
USED_UNSEEN := $(USED_UNSEEN),generate_until,init_timeout,loglikelihood_rolling
USED_UNSEEN := $(USED_UNSEEN),fill_uninitialized_memory,recompile_limit,post_processor,readable,readinto
USED_UNSEEN := $(USED_UNSEEN),LAST,gradients,leaving,machine,model_logits,modified_ns,point_to_point
USED_UNSEEN := $(USED_UNSEEN),exec_module,full_name,inplace,val_trained_tokens,visit_Call,visit_Import,visit_ImportFrom
USED_UNSEEN := $(USED_UNSEEN),caption,filters,globals,picture,row_labels,style,x_label,y_label,_repr_html_

.PHONY: demo test test-slurm test-torch test-null-gpu quick lint bench gpu-check gpu-wheels

demo: .venv-demo/ready
	.venv-demo/bin/rankwise demo

# The tests start hundreds of processes, which may not be allowed to cache their bytecode.
test: .venv/ready .venv/olmo-core/ready
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest $(WORKERS) -m "not null_gpu"

# The tests that start a cluster, on another Slurm: make test-slurm SLURM=22.05, or SLURM=system for the one on PATH.
SLURM ?= 24.11
test-slurm: .venv/ready
	$(if $(filter system,$(SLURM)),,tests/get-slurm $(SLURM))
	$(BIN)/python -m compileall -q src
	TEST_SLURM=$(SLURM) $(BIN)/pytest $(WORKERS) -m slurm

# The same tests on another torch, since we lean on private calls: make test-torch TORCH=2.11.0
test-torch: .venv/torch-$(TORCH)/ready .venv/olmo-core/ready
	$(<D)/bin/python -m compileall -q src
	$(<D)/bin/pytest $(WORKERS) -m "not null_gpu"

# pytest runs in .venv, and the processes that the tests start on the null GPU run in .venv-cuda.
test-null-gpu: .venv/ready .venv-cuda/ready
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest $(WORKERS) -m null_gpu tests/null_gpu

quick: .venv/ready
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n 2 --dist loadfile -m "not (slow or slurm or browser or hub or null_gpu)"

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/vulture src --exclude own_code/templates --ignore-decorators "@model_validator,@model_serializer" --ignore-names $(USED_UNSEEN)
	$(BIN)/mypy

# For example: make bench ARGS="--recipe llama3-1b --optimizer muon model.layers=2". ARGS=--help lists the flags.
bench: .venv-bench/ready
	.venv-bench/bin/python benchmarks/step.py $(ARGS)

# For example: make gpu-check PARTS="train nccl". With WHEELS=gpu-wheels it needs no network, and runs on the torch
# that $(GPU_PYTHON) already has. docs/gpu-check.md has more.
GPU_PYTHON ?= python3
ifdef WHEELS
gpu-check:
	rm -rf .venv-wheels
	"$(GPU_PYTHON)" -m pip install --quiet --no-index --no-deps --no-compile --target .venv-wheels "$(WHEELS)"/*.whl
	PYTHONPATH="$$PWD/src:$$PWD/.venv-wheels$${PYTHONPATH:+:$$PYTHONPATH}" "$(GPU_PYTHON)" -m tests.gpu_check $(PARTS) $(ARGS)
else
gpu-check: .venv/ready .venv-bench/ready
	$(BIN)/python -m tests.gpu_check --peers-python .venv-bench/bin/python $(PARTS) $(ARGS)
endif

# The GPU machine's Python and processor, which need not be this machine's.
WHEEL_PYTHON ?= 3.12
WHEEL_ARCH ?= x86_64
gpu-wheels:
	rm -f gpu-wheels/*.whl
	$(PYTHON) -m pip download --quiet --dest gpu-wheels --no-deps --only-binary :all: --python-version $(WHEEL_PYTHON) \
		--platform manylinux_2_28_$(WHEEL_ARCH) --platform manylinux2014_$(WHEEL_ARCH) \
		-c constraints.txt -c tests/data/olmo-core.txt -r tests/gpu_check/wheels.txt
	du -sh gpu-wheels

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

# Only rankwise and its dependencies, without the tools for tests.
.venv-demo/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/torch-$(TORCH)/ready: pyproject.toml constraints.txt
	$(if $(TORCH),,$(error Give a version, as in: make test-torch TORCH=2.11.0))
	$(PYTHON) -m venv $(@D)
	sed 's/^torch==.*/torch==$(TORCH)/' constraints.txt >$(@D)/constraints.txt
	$(@D)/bin/pip install --quiet -c $(@D)/constraints.txt -e ".[dev]"
	touch $@

# Only the CUDA build of torch is installed here. A .pth file adds all other packages from .venv.
.venv-cuda/ready: constraints.txt tests/null_gpu/requirements.txt
	$(PYTHON) -m venv $(@D)
	grep -v '^torch==' constraints.txt >$(@D)/constraints.txt
	$(@D)/bin/pip install --quiet -c $(@D)/constraints.txt -r tests/null_gpu/requirements.txt
	cd $(@D) && for packages in lib/*/site-packages; do echo "../../../../.venv/$$packages" >$$packages/rest.pth; done
	touch $@

# Enough of OLMo-core for a test to read our shards with it. Only that test's process sees this folder.
.venv/olmo-core/ready: .venv/ready tests/data/olmo-core.txt
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-deps --no-compile --target $(@D) -r tests/data/olmo-core.txt
	touch $@

# OLMo-core needs older versions of some of our dependencies, so the peers have an environment of their own.
.venv-bench/ready: pyproject.toml benchmarks/constraints.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet -c benchmarks/constraints.txt -e ".[bench]"
	touch $@
