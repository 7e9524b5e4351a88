# The fields and the pattern syntax are described in catalogue.py.
- kind: version_skew
  title: "`cannot import name`, or a missing attribute"
  cause: The installed libraries come from releases that do not fit each other.
  fix: >-
    Upgrade them together (`pip install -U diffusers transformers huggingface_hub`), with the torchvision made for
    your torch, or install sdgraph in a new virtual environment. `sdgraph doctor` names the pair that disagrees.
  phases: [import, load]
  signs:
    - cannot import name (?![^\n]{0,200}circular import)
    - operator torchvision::\w{1,40} does not exist|partially initialized module 'torchvision'
    - undefined symbol ~ (torch|c10|_zn2at|cuda|nccl|nvjit|cublas|cusparse|hip|sycl|ijit)
    - numpy\.dtype size changed|compiled using numpy 1|_array_api not found|numpy\.core\.multiarray failed to import
    - no module named '(torch|torchvision|diffusers|transformers|huggingface_hub|pytorch_lightning|numpy)\.\w
    - is required for a normal functioning of this module|xformers can't load c\+\+/cuda
    - "'clip\\w{1,40}' object has no attribute"
    - (compile-time|compiled against) ~ (pytorch|torch) ~ (differ|run-?time)|needs to work with pytorch
  hints:
    - module '(torch|diffusers|transformers|huggingface_hub|numpy|accelerate|peft|triton|pil)[\w.]{0,60}' has no attribute(?! 'hpu')
    - unexpected keyword argument && diffusers|transformers|huggingface|hf_hub|accelerate|peft|from_pretrained|use_auth_token|weights_only
    - (unet2d|autoencoderkl|clip|stablediffusion|ddim|attnprocessor)\w{0,40}'? (object )?has no attribute
    - no module named '(torchvision|diffusers|transformers|huggingface_hub|open_clip|safetensors)'|has been removed in ~ (torch|diffusers|transformers)
    - (failed to import|could not import module) ~ (diffusers|transformers|clip|auto)
    - (torch|diffusers|transformers|huggingface.hub|accelerate|peft)\S{0,20} (\S{1,20} )?requires ~ (but (you have|found)|incompatible)
    - (requires?|need) ~ (upgrade|newer version of|latest version of) ~ (torch|diffusers|transformers|peft|accelerate)

- kind: wrong_wheel_or_driver
  title: torch finds no GPU or no driver
  cause: This build of torch is not for the accelerator present, or the accelerator's driver is missing or too old.
  fix: >-
    Install the torch build for your hardware (CUDA for NVIDIA, ROCm for AMD, XPU for Intel) and its driver; in a
    container, pass the device through. Installing another package can silently replace torch. `sdgraph doctor`
    compares build and hardware; --device cpu runs without either.
  phases: [import, load]
  signs:
    - found no nvidia driver|(torch|pytorch) (is )?not (compiled|linked) with ~ (cuda|xpu|rocm|hip|mps)
    - no (cuda|hip|xpu|rocm)(-capable)? (gpus?|devices?) (are |is |were )?(available|detected|found)
    - driver ~ (is too old|version is insufficient)|driver/library version mismatch|cuda driver initialization failed
    - (cuda|hip)_?error_?(no_?device|insufficient_?driver|system_?driver_?mismatch)
    - number of (dpcpp|xpu|sycl) devices|xpu device count is zero|no device of requested type|can't initialize level zero
    - lib(cuda|cudart|cudnn|cublas|nvidia-ml|amdhip64|hip|roc|miopen|hsa-runtime64|ze_loader|sycl|mkl_sycl|synapse)\w{0,20}\.so ~ cannot open
    - torch is not able to use gpu|unsupported display driver|forward compatibility was attempted
    - unable to open /dev/kfd|/dev/kfd ~ (permission denied|no such file)|rock module is not loaded
    - couldn't communicate with the nvidia driver|attempting to deserialize object on a cuda device
    - no (available )?(habana|gaudi|hpu|tenstorrent) (devices?|cards?) ~ (found|available|detected)|habanalabs ~ (driver|module) ~ not loaded
    - unexpected error from cudagetdevicecount|(pi|ur_result)_error_device_not_found|ze_result_error_uninitialized
  hints:
    - (cuda|xpu)\.is_available\(\) ~ (returns|is|gives) false
    - (torch|pytorch) ~ (does not|doesn't|can't|cannot) (see|detect|find) ~ (gpu|card)

- kind: gpu_arch_mismatch
  title: "`invalid device function`, `no kernel image`"
  cause: This build of torch holds no kernels for the card's architecture.
  fix: >-
    Install a build that lists the card (`sdgraph doctor` shows both sides). On a Radeon, HSA_OVERRIDE_GFX_VERSION
    borrows a sibling's kernels: 10.3.0 for RDNA2, 11.0.0 for RDNA3.
  devices: [cuda]
  signs:
    - invalid device function|invalid_?device_?function|no_?binary_?for_?gpu|no_?kernel_?image|no kernel image
    - unable to find code object|invalid_isa|device kernel image is invalid|no compatible code objects
    - sm_\d{2,3}a? is not compatible|no longer supports this gpu|minimum (and maximum )?cuda capability supported
    - (cannot read|could not load) ~ tensilelibrary|tensilelibrary ~ (no such file|illegal seek|for gpu arch)
    - unsupported (gpu|hip|cuda) architecture|sm_\d{2,3}a?' is not (defined|a recognized)
    - gfx\d{3,4}\w? (is )?(not supported|unsupported)
  hints:
    - segmentation fault|sigsegv && libamdhip64|\bgfx\d|rocm

- kind: rocm_igpu_selected
  title: ROCm picked the integrated GPU
  cause: ROCm sees the processor's integrated GPU beside the discrete card, and has no kernels for it.
  fix: >-
    Show ROCm only the discrete card, with HIP_VISIBLE_DEVICES set to its number (`sdgraph doctor` prints it). If it
    still crashes, turn the integrated GPU off in the BIOS.
  devices: [cuda]
  environment: {integrated_beside_discrete: "yes"}
  signs:
    - &rocm_failure_with_igpu >-
      invalid.?device.?function|no_?binary_?for_?gpu|tensilelibrary|segmentation fault|sigsegv|memory access fault
      && \bigpu|integrated (gpu|graphics|radeon)|gfx(90c|103[567]|1103)|radeon(\(tm\))? (\d{3}m )?graphics|raphael
      && \bhip|rocm|rocblas|radeon|gfx\d
    - hip ?error:? ?invalid ?device ?function
  hints:
    - (picks?|picked|selects?|selected|chooses|chose|uses|using|runs? on) ~ (\bigpu|integrated (gpu|graphics|radeon)) ~ (instead|rather than|not the)
  context:
    - \bigpu|integrated (gpu|graphics|radeon)|gfx(90c|103[567]|1103)|radeon(\(tm\))? (\d{3}m )?graphics|raphael

- kind: hpu_kernel_path
  title: "Gaudi: `Graph compile failed`, status 26"
  cause: Gaudi's graph compiler could not build the graph, most often because it has no kernel library.
  fix: >-
    Set GC_KERNEL_PATH=/usr/lib/habanalabs/libtpc_kernels.so and start again. If it is set already, --debug makes
    Gaudi's logs name the operator at fault.
  devices: [hpu]
  environment: {GC_KERNEL_PATH: ""}
  signs:
    - gc_kernel_path ~ (not set|unset|not defined|undefined|empty|missing|not found|not exist)
    - libtpc_kernels ~ (cannot open|not found|no such file|not exist)|(failed|unable) to load ~ (libtpc_kernels|tpc kernel)
  hints:
    - graph compil(e|ation) failed && synstatus|habana|hpu|gaudi|synapse|generice? failure|failed\. 26
    - synstatus[ =]{1,3}26\b|syngraphcompile ~ fail
  context:
    - graph compil(e|ation) failed

- kind: hpu_lazy_mode
  title: "Gaudi: HPU graphs need lazy mode"
  cause: Gaudi's bridge is in the wrong mode or was not loaded. HPU graphs need lazy mode; torch.compile needs eager mode.
  fix: >-
    Set PT_HPU_LAZY_MODE=1 before torch is imported, use Intel's build of torch, and import habana_frameworks.torch
    before touching torch.hpu. For torch.compile or a stock torch set PT_HPU_LAZY_MODE=0.
  signs:
    - (available|supported|works?) ~ in lazy mode only|only (available |supported )?in lazy mode|not supported in lazy mode
    - has no attribute '(hpu|hpugraph|wrap_in_hpu_graph)'|no module named 'torch\.hpu'
    - hpu.?graph ~ (not supported|unsupported|not available) ~ eager|hpu.?graphs? ~ requires? ~ lazy
    - not linked with support for hpu|invalid backend. 'hpu_backend|cannot import name '(hpugraph|wrap_in_hpu_graph)'
    - pt_hpu_lazy_mode ~ (must|should|needs to) be|(requires?|please set) ~ pt_hpu_lazy_mode
  context: [hpu]
  unless: [cpu fallback is not supported]

- kind: device_busy
  title: The device is held by another process
  cause: The device could not be claimed, most likely because another process holds it.
  fix: >-
    Find the holder with hl-smi, nvidia-smi, rocm-smi or tt-smi and let it finish, or choose an idle card with
    --device (on Gaudi, HABANA_VISIBLE_MODULES).
  phases: [import, load]
  signs:
    - device acquire failed|(failed|unable) to acquire ~ (device|hpu|card)|syndeviceacquire\w{0,20} ~ fail|synstatus[ =]{1,3}8\b
    - busy or unavailable|(cuda|hip)_?error_?devices?_?(unavailable|already_?in_?use)|exclusive-thread device already in use
    - \b(tpu|hpu|gpu|device|card|chip) (\d{1,2} )?is (already )?(in use|being used|held) by|syndevice(busy|alreadyacquired)
    - /dev/(accel|vfio|tenstorrent|kfd|dri|nvidia|hl) ~ busy|waiting for lock ~ chip_in_use
