PYTHON ?= python3
VENV ?= .venv
GPU_PYTHON ?= 3.12
BIN := $(VENV)/bin
# The oldest generator that pyproject.toml's protobuf allows: newer code would not load there.
PACKAGES_protoc := grpcio-tools==1.68.1
PACKAGES_buf := buf-bin
# This wheel holds a Triton server, whose Python backend needs only NumPy 1.
PACKAGES_triton := --no-deps nvidia-pytriton==0.7.0 'numpy<2'
# This release of tritonclient holds the program perf_analyzer.
PACKAGES_perf := --no-deps tritonclient==2.41.0 nvidia-cuda-runtime-cu12
PACKAGES_kserve := --no-deps kserve
# `make test` has the newest CuPy for CUDA 12, which cannot compile kernels. These are the others.
GPU_TESTERS := hypothesis psutil pytest pytest-timeout
PACKAGES_cupy-oldest := -e '.[cuda12]' cupy-cuda12x==14.1.0 $(GPU_TESTERS)
PACKAGES_cupy-cuda13 := -e '.[cuda13]' 'cuda-toolkit[cudart,nvrtc]==13.*' $(GPU_TESTERS)

.PHONY: probe test test-cupy test-cupy-oldest test-cupy-cuda13 test-gpu gpu-wheels lint protos \
	check-protos check-install tools bench soak fuzz

probe: $(VENV)/has-base
	$(BIN)/tensorwire probe

test: $(VENV)/has-test
	$(BIN)/python -m pytest $(ARGS)

# The GPU tests over the fake CUDA, with other builds of CuPy.
test-cupy: test-cupy-oldest test-cupy-cuda13

test-cupy-oldest test-cupy-cuda13: test-%: .venv-%/ready
	.venv-$*/bin/python -m pytest -q --basetemp=.venv-$*/tmp tests/gpu $(ARGS)

# On hardware, in the active environment. docs/gpu.md says what that needs.
test-gpu:
	$(PYTHON) -m tests.gpu $(ARGS)

# For a GPU machine with no network: what an environment for PyTorch and CuPy is likely to lack.
gpu-wheels:
	rm -rf build/gpu-wheels
	$(PYTHON) -m pip download -q -d build/gpu-wheels --only-binary=:all: \
		--python-version $(GPU_PYTHON) --platform manylinux2014_x86_64 \
		--platform manylinux_2_28_x86_64 \
		grpcio grpcio-health-checking grpcio-reflection opentelemetry-api prometheus-client

# mypy and import-linter find every folder of the package only in an installed copy.
lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lib build/typed
	$(BIN)/pip install -q --no-deps --target build/typed .
	cd build/typed && $(abspath $(BIN))/mypy --config-file ../../pyproject.toml \
		--cache-dir ../../.mypy_cache tensorwire
	cd build/typed && $(abspath $(BIN))/lint-imports --no-cache ../../pyproject.toml

protos: build/generated
	cp build/generated/tensorwire/protos/* protos/

check-protos: build/generated .venv-buf/ready
	.venv-buf/bin/buf lint
	for file in build/generated/tensorwire/protos/*; do \
		cmp $$file protos/$${file##*/} || { echo "stale: run make protos"; exit 1; }; done

check-install: $(VENV)/has-lint
	sh .ci/check-install $(abspath $(BIN))/python

# What tests/interop calls us with, and calls. Without one of these, its tests skip.
# They need Linux on x86-64, npm and micromamba, and perf_analyzer needs libb64.
tools: $(addsuffix /ready,.venv-protoc .venv-grpcurl .venv-triton .venv-perf .venv-kserve) \
	examples/node/node_modules

bench: $(VENV)/has-base
	$(BIN)/pip install -q -r benchmarks/requirements.txt
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(VENV)/has-test
	$(BIN)/python -m tests.soak $(ARGS)

fuzz: $(VENV)/has-test $(VENV)/has-fuzz
	$(BIN)/python -m tests.fuzz $(ARGS)

$(VENV)/has-base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/has-%: $(VENV)/has-base
	$(BIN)/pip install -q -e '.[$*]'
	touch $@

.venv-%/ready: Makefile
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q $(PACKAGES_$*)
	touch $@

.venv-grpcurl/ready:
	micromamba create -q -y -p $(abspath $(@D)) -c conda-forge grpcurl
	touch $@

examples/node/node_modules: examples/node/package.json
	cd examples/node && npm install --silent --ignore-scripts
	touch $@

build/generated: .venv-protoc/ready $(wildcard protos/*.proto)
	rm -rf $@ && mkdir -p $@
	.venv-protoc/bin/python -m grpc_tools.protoc -Itensorwire/protos=protos \
		--python_out=$@ --pyi_out=$@ $(addprefix tensorwire/,$(wildcard protos/*.proto))
