# A second environment, on the newest torch that both torch_xla and iree-turbine support.
VENDORS := .venv-vendors
COMPILERS := torch==2.9.1 torchvision==0.24.1 torch_xla==2.9.0 \
	iree-turbine==3.9.0 iree-base-compiler==3.14.0 iree-base-runtime==3.14.0
# On the older torch, only the tests of the code that calls torch's private functions are run again.
NEAR_TORCH := tests/runtime tests/models/test_loading.py tests/checks/test_conformance.py \
	tests/pipeline/test_reference.py tests/pipeline/test_accelerate.py tests/pipeline/test_device_pipeline.py \
	--ignore tests/runtime/targets/test_stored_kernels.py --deselect tests/runtime/targets/test_mixed.py::TestKernels

.PHONY: test-vendors test-compilers test-older-torch
test-vendors: test-compilers test-older-torch

# The import comes first: a vendor that does not load must fail, not skip its tests.
# These tests have a run of their own, since XLA and the lazy device can't share a process.
test-compilers: $(VENDORS)/.installed
	PJRT_DEVICE=CPU $(VENDORS)/bin/python -c "import torch_xla, iree.turbine.aot"
	PJRT_DEVICE=CPU $(VENDORS)/bin/python -m pytest -m vendor

test-older-torch: $(VENDORS)/.installed
	PJRT_DEVICE=CPU SDGRAPH_HISTORIES=4 $(call PYTEST,$(VENDORS)/bin) -m "$(QUICK)" $(NEAR_TORCH)

# This step writes nothing to the checkout's sdgraph.egg-info, so it can run while .venv is being installed.
$(VENDORS)/.compilers: vendors.mk
	$(PYTHON) -m venv $(VENDORS)
	$(VENDORS)/bin/pip install $(COMPILERS)
	touch $@

$(VENDORS)/.installed: $(VENDORS)/.compilers setup.cfg
	$(VENDORS)/bin/pip install $(COMPILERS) -e ".[dev,serve,ray]"
	$(VENDORS)/bin/pip install $(K_DIFFUSION)
	touch $@
