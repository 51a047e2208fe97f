# Each target makes the virtual environment that it needs. Only Rust and Python 3.11 or later must be installed.
PYTHON ?= python3
UV = .venv-uv/bin/uv --quiet
CARGO_TEST = cargo test --workspace --exclude pelton-python --quiet
# The stub of the extension does not list these.
DEFERRED_METHODS = from pelton._tensor_methods.deferred import NAMES; [print('pelton._core.Tensor.' + name) for name in NAMES]
OTHER_ISAS = from pelton import _core; print(*set(_core.instruction_sets()) - {_core.instruction_set()})
KERNEL_TESTS = tests/test_bfloat16.py tests/onnx/test_precision.py \
	tests/conformance/test_table.py tests/conformance/test_special_values.py tests/onnx/test_node_cases.py \
	tests/jit/test_random_graphs.py tests/jit/test_recognition.py
# The tests' wheel keeps its assertions and overflow checks, and shares its crates with `cargo test`.
PROFILE ?= $(if $(filter test test-interop test-vulkan test-cuda lint docs fuzz,$(MAKECMDGOALS)),dev,release)
# By this name it takes the place of the installed provider. NVRTC, from PyTorch's wheels, must accept each kernel too.
EMULATOR = plugins/target/release/libpelton_cuda-emulated.so
NVIDIA_FOLDERS = import pelton_cuda; print(*pelton_cuda.library_folders(), sep=':')
ON_THE_EMULATOR = PELTON_PLUGIN_PATH=$(CURDIR)/$(EMULATOR) PELTON_EMULATED_NVRTC=75,90 \
	PELTON_CUDA_CACHE=$(CURDIR)/plugins/target/kernels LD_LIBRARY_PATH=$$(.venv-interop/bin/python -c "$(NVIDIA_FOLDERS)") \
	.venv-interop/bin/pytest -q -n 2 --device cuda:0
# A software driver spends most of its time optimizing small shaders.
ON_VULKAN = GALLIVM_PERF=nopt .venv-interop/bin/pytest -q -n 2 --device gpu:0
KIT_PYTHON ?= 3.12
FUZZ_TARGETS ?= onnx executable safetensors
FUZZ_SECONDS ?= 600

.PHONY: demo test test-interop test-vulkan test-cuda plugins gpu-kit bench bench-language fuzz lint docs format wheel
.PRECIOUS: .venv-%/ready

demo: build-demo
	.venv-demo/bin/pelton demo $(TEXT)

# The kernels differ for each instruction set, so their tests run again on the others that this processor has.
test: lint
	$(CARGO_TEST)
	.venv-test/bin/pytest -q -n 2 --ignore tests/interop --ignore tests/gpu --ignore tests/package
	for isa in $$(.venv-test/bin/python -c "$(OTHER_ISAS)"); do \
		echo "== $$isa" && export PELTON_ISA=$$isa && \
		$(CARGO_TEST) --tests && .venv-test/bin/pytest -q -n 2 $(KERNEL_TESTS) || exit 1; \
	done
	.venv-test/bin/pytest -q tests/package

test-interop test-vulkan test-cuda: export HF_HUB_DISABLE_TELEMETRY = 1
test-interop test-vulkan test-cuda: export ORT_DISABLE_TELEMETRY = 1
test-interop: plugins
	.venv-interop/bin/pytest -q -n 2 tests/interop
	$(ON_VULKAN) tests/gpu
	$(ON_VULKAN) tests/conformance/test_table.py -k "test_layouts and eager"
	$(ON_THE_EMULATOR) tests/gpu/test_cuda.py tests/gpu/test_decoding.py tests/gpu/test_device.py

test-vulkan: plugins
	$(ON_VULKAN) tests/gpu tests/conformance

test-cuda: plugins
	$(ON_THE_EMULATOR) tests/gpu tests/conformance

plugins: build-interop
	$(UV) pip install --python .venv-interop --reinstall --no-deps ./plugins/gpu ./plugins/cuda
	cd plugins && cargo test --quiet --release --locked -p pelton-cuda-emulator && \
		cargo build --quiet --release --locked -p pelton-cuda-emulator
	ln -sf libpelton_cuda_emulator.so $(EMULATOR)

# For a machine with a GPU, Python and PyTorch, but no Rust and no network.
gpu-kit: wheel
	rm -rf target/gpu-kit
	$(UV) pip install --python .venv-demo --target target/gpu-kit/site --no-deps target/wheels/*.whl ./plugins/gpu ./plugins/cuda
	$(UV) pip install --python .venv-demo --target target/gpu-kit/spare --python-version $(KIT_PYTHON) \
		--python-platform x86_64-manylinux_2_28 --only-binary :all: --group kit
	git ls-files -z benchmarks docs/gpu.md pyproject.toml tests/*.py tests/conformance tests/distributed tests/gpu tests/parallel \
		| xargs -0 cp --parents --target-directory target/gpu-kit
	cp plugins/run-kit target/gpu-kit/run
	tar --create --xz --file target/gpu-kit.tar.xz --directory target gpu-kit
	test $$(stat --format %s target/gpu-kit.tar.xz) -lt $$((64 << 20))

bench: build-bench
	.venv-bench/bin/python benchmarks/compare.py $(SUITES)
	.venv-bench/bin/python benchmarks/compiling.py
	.venv-bench/bin/python benchmarks/importing.py
	.venv-bench/bin/python benchmarks/autocast.py
	.venv-bench/bin/python benchmarks/quantized.py
	.venv-bench/bin/python benchmarks/sweep.py
	.venv-bench/bin/python benchmarks/sparse.py
	.venv-bench/bin/python benchmarks/torch_backend.py
	.venv-bench/bin/python benchmarks/porting.py
	.venv-bench/bin/python benchmarks/loading.py
	.venv-bench/bin/python benchmarks/scaling.py
	.venv-bench/bin/python benchmarks/reliability.py

# llama.cpp is compiled for this processor, which takes minutes.
bench-language: build-bench
	$(UV) pip install --python .venv-bench gguf llama-cpp-python onnxruntime-genai peft
	.venv-bench/bin/python benchmarks/language.py prompt decode long
	.venv-bench/bin/python benchmarks/language.py lora quality --size 135M

# Needs a nightly toolchain and cargo-fuzz. The targets limit their own memory, which a sanitizer cannot live with.
fuzz: export PATH := $(CURDIR)/.venv-test/bin:$(PATH)
fuzz: build-test
	python fuzz/seed.py
	for target in $(FUZZ_TARGETS); do \
		cargo +nightly fuzz run --sanitizer none --codegen-units 16 $$target -- -max_total_time=$(FUZZ_SECONDS) \
			-max_len=4096 -timeout=10 -fork=1 $$(test $$target = executable && echo -dict=fuzz/corpus/executable.dict) || exit 1; \
	done

lint: docs
	cargo fmt --all --check
	cd fuzz && cargo fmt --check
	PYO3_PYTHON=$(CURDIR)/.venv-test/bin/python cargo clippy --workspace --all-targets -- -D warnings
	cd plugins && cargo fmt --all --check && cargo clippy --workspace --all-targets --locked -- -D warnings
	.venv-test/bin/ruff check
	.venv-test/bin/ruff format --check
	.venv-test/bin/mypy
	.venv-test/bin/python -c "$(DEFERRED_METHODS)" > target/deferred-methods
	.venv-test/bin/python -m mypy.stubtest pelton._core --allowlist target/deferred-methods --ignore-unused-allowlist
	if command -v actionlint; then actionlint; else echo "actionlint is not installed, so the workflow was not checked"; fi

docs: build-test
	.venv-test/bin/mkdocs build --strict --site-dir target/site

format: .venv-test/ready
	cargo fmt --all
	cd plugins && cargo fmt --all
	.venv-test/bin/ruff format

# One wheel serves every environment. Building in each would compile the extension again for each interpreter.
wheel: .venv-demo/ready
	rm -rf target/wheels
	.venv-demo/bin/maturin build --profile $(PROFILE) --quiet --interpreter .venv-demo/bin/python

build-%: .venv-%/ready wheel
	$(UV) pip install --python .venv-$* --reinstall --no-deps target/wheels/*.whl

.venv-uv/bin/uv:
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/python -m pip install --quiet "uv>=0.7"

.venv-%/ready: pyproject.toml | .venv-uv/bin/uv
	$(PYTHON) -m venv --without-pip .venv-$*
	$(UV) pip install --python .venv-$* --group $*
	touch $@
