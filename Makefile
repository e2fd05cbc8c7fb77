PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The oldest generator that pyproject.toml's protobuf allows: newer code would not load there.
PROTOC := grpcio-tools==1.68.1

.PHONY: probe test test-gpu lint protos check-protos check-install bench

probe: $(VENV)/has-base
	$(BIN)/tensorwire probe

test: $(VENV)/has-test
	$(BIN)/python -m pytest

# In the active environment, which must have CuPy, the test extra's packages and a GPU.
test-gpu:
	TENSORWIRE_TEST_GPU=real $(PYTHON) -m pytest tests/gpu

# mypy finds every folder of the package only in an installed copy.
lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lib build/typed
	$(BIN)/pip install -q --no-deps --target build/typed .
	cd build/typed && $(abspath $(BIN))/mypy --config-file ../../pyproject.toml \
		--cache-dir ../../.mypy_cache tensorwire

protos: build/generated
	cp build/generated/tensorwire/protos/* protos/

check-protos: build/generated
	for file in build/generated/tensorwire/protos/*; do \
		cmp $$file protos/$${file##*/} || { echo "stale: run make protos"; exit 1; }; done

check-install: $(VENV)/has-lint
	sh .ci/check-install $(abspath $(BIN))/python

bench: $(VENV)/has-base
	$(BIN)/pip install -q -r benchmarks/requirements.txt
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/has-base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/has-%: $(VENV)/has-base
	$(BIN)/pip install -q -e '.[$*]'
	touch $@

.venv-protoc/ready: Makefile
	$(PYTHON) -m venv .venv-protoc
	.venv-protoc/bin/pip install -q '$(PROTOC)'
	touch $@

build/generated: .venv-protoc/ready $(wildcard protos/*.proto)
	rm -rf $@ && mkdir -p $@
	.venv-protoc/bin/python -m grpc_tools.protoc -Itensorwire/protos=protos \
		--python_out=$@ --pyi_out=$@ $(addprefix tensorwire/,$(wildcard protos/*.proto))
