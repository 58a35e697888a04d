# `make demo` and `make test` set up everything that they need.
PYTHON ?= python3
BIN := .venv/bin
VLLM_BIN := .venv-vllm/bin
CMAKE_FLAGS ?=
# pip then compiles as the presets do, and ccache has its objects.
export CXX
export CMAKE_ARGS = $(CMAKE_FLAGS)
PACKAGE_SOURCES := pyproject.toml CMakeLists.txt \
	$(shell find cmake include src python -not -path '*/__pycache__*')

.PHONY: demo test test-python test-vllm test-gpu bench bench-vllm fake-cuda lint format clean system \
	cluster-tools

demo: .venv/tiffin.installed
	$(BIN)/python examples/demo.py

test: test-release test-python test-vllm

test-python: .venv/tiffin.installed .venv/dev.installed fake-cuda | cluster-tools
	$(BIN)/python -m pytest

test-vllm: .venv-vllm/tiffin.installed | cluster-tools
	$(VLLM_BIN)/python -m pytest tests/vllm

# All that needs a GPU, and fails without one.
test-gpu: export TIFFIN_TEST_GPU = 1
test-gpu: .venv/tiffin.installed .venv/dev.installed .venv-vllm/tiffin.installed fake-cuda
	$(BIN)/python -m pytest tests/python/test_gpu.py
	$(BIN)/tiffin bench --only gpu
	$(VLLM_BIN)/python -m pytest tests/vllm/test_engine.py
	$(VLLM_BIN)/tiffin bench --only vllm

# test-release, test-asan and test-tsan: the C++ tests under that CMake preset.
test-%: build-% | cluster-tools
	ctest --preset $* --parallel $$(nproc)

build-%: | system
	cmake --preset $* $(CMAKE_FLAGS)
	cmake --build --preset $*

bench: .venv/tiffin.installed
	scripts/install-system-packages fio etcd-server
	$(BIN)/tiffin bench --all --disk build

# On the CPU, through the tests' shim.
bench-vllm: .venv-vllm/tiffin.installed
	env $$(cat tests/vllm/cpu_shim/environment) PYTHONPATH=tests/vllm/cpu_shim VLLM_NO_USAGE_STATS=1 \
		$(VLLM_BIN)/tiffin bench --only vllm

lint: .venv/dev.installed
	scripts/lint

format: .venv/dev.installed
	scripts/lint --fix

clean:
	rm -rf build .venv .venv-vllm

system:
	@scripts/install-system-packages

cluster-tools:
	@scripts/install-system-packages etcd-server iproute2 openssl

fake-cuda: | system
	cmake --preset release $(CMAKE_FLAGS)
	cmake --build --preset release --target tiffin_fake_cuda

$(BIN)/pip $(VLLM_BIN)/pip: | system
	$(PYTHON) -m venv $(dir $(@D))

.venv/%.installed: requirements/%.txt | $(BIN)/pip
	scripts/install-python-packages .venv $<
	touch $@

.venv/dev.installed: .venv/demo.installed

.venv/tiffin.installed: .venv/demo.installed $(PACKAGE_SOURCES)
	$(BIN)/pip install --no-build-isolation --no-deps .
	touch $@

.venv-vllm/vllm.installed: requirements/vllm.txt | $(VLLM_BIN)/pip
	scripts/install-python-packages .venv-vllm $<
	touch $@

# Built in the first environment, where all is compiled already.
.venv-vllm/tiffin.installed: .venv-vllm/vllm.installed .venv/tiffin.installed
	rm -rf build/dist
	$(BIN)/pip wheel --no-build-isolation --no-deps --wheel-dir build/dist .
	$(VLLM_BIN)/pip install --force-reinstall --no-deps build/dist/*.whl
	touch $@
