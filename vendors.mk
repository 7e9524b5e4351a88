# A second environment, on the newest torch that both torch_xla and iree-turbine support.
VENDORS := .venv-vendors
# On the older torch, only the tests of the code that calls torch's private functions are run again.
NEAR_TORCH := tests/runtime tests/pipeline/test_reference.py tests/pipeline/test_accelerate.py

$(VENDORS)/.installed: setup.cfg vendors.mk
	$(PYTHON) -m venv $(VENDORS)
	$(VENDORS)/bin/pip install torch==2.9.1 torchvision==0.24.1 torch_xla==2.9.0 \
		iree-turbine==3.9.0 iree-base-compiler==3.14.0 iree-base-runtime==3.14.0 -e ".[dev,serve,ray]"
	$(VENDORS)/bin/pip install $(K_DIFFUSION)
	touch $@

# The import comes first: a vendor that does not load must fail, not skip its tests.
# pytest runs twice, since XLA and the lazy device can't share a process.
.PHONY: test-vendors
test-vendors: $(VENDORS)/.installed
	PJRT_DEVICE=CPU $(VENDORS)/bin/python -c "import torch_xla, iree.turbine.aot"
	PJRT_DEVICE=CPU $(VENDORS)/bin/python -m pytest -m vendor
	PJRT_DEVICE=CPU $(call PYTEST,$(VENDORS)/bin) -m "not slow and not vendor and not simulated and not triton" \
		$(NEAR_TORCH)
