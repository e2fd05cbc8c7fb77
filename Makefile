PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The oldest generator that pyproject.toml's protobuf allows: newer code would not load there.
PACKAGES_protoc := grpcio-tools==1.68.1
PACKAGES_buf := buf-bin
# This wheel holds a Triton server, whose Python backend needs only NumPy 1.
PACKAGES_triton := --no-deps nvidia-pytriton==0.7.0 'numpy<2'
# This release of tritonclient holds the program perf_analyzer.
PACKAGES_perf := --no-deps tritonclient==2.41.0 nvidia-cuda-runtime-cu12
PACKAGES_kserve := --no-deps kserve

.PHONY: probe test test-gpu lint protos check-protos check-install tools bench soak fuzz

probe: $(VENV)/has-base
	$(BIN)/tensorwire probe

test: $(VENV)/has-test
	$(BIN)/python -m pytest $(ARGS)

# In the active environment, which must have CuPy, the test extra's packages and a GPU.
test-gpu:
	TENSORWIRE_TEST_GPU=real $(PYTHON) -m pytest tests/gpu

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
