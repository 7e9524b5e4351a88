# The fields and the pattern syntax are described in catalogue.py.
- kind: version_skew
  title: "`cannot import name`, or a missing attribute"
  cause: The installed libraries come from releases that do not fit each other.
  fix: >-
    Upgrade them together (`pip install -U diffusers transformers huggingface_hub`), with the torchvision made for
    your torch, or install sdgraph in a new virtual environment. `sdgraph doctor` names the pair that disagrees.
  phases: [import, load]
  signs:
    - operator torchvision::\w{1,40} does not exist|partially initialized module 'torchvision'
    - undefined symbol ~ (torch|c10|_zn2at|cuda|nccl|nvjit|cublas|cusparse|hip|sycl|ijit)
    - numpy\.dtype size changed|compiled using numpy 1|_array_api not found|numpy\.core\.multiarray failed to import
    - is required for a normal functioning of this module|xformers can't load c\+\+/cuda
    - (compile-time|compiled against) ~ (pytorch|torch) ~ (differ|run-?time)|needs to work with pytorch
    - resolutionimpossible|conflicting dependencies|cudnn version incompatibility
    - compiled with different cuda (major )?versions|detected cuda version ~ mismatches
    - pjrt api version ~ (mismatch|older|incompatible)|mismatched pjrt plugin
    - (dynamo|torch\.compile) is not supported on python|not yet supported for torch\.compile|incompatible python version
    - (ze|ur)_result_error_unsupported_version|miopenstatusversionmismatch|cudnn_status_(sublibrary_)?version_mismatch
    - undefined symbol ~ (_zn3c10|_znk3c10|_znk2at|_zn3xla|_zn2tt|habana|\bur[a-z]{4}|\bze[a-z]{4}|hsa_|amd_comgr|rocm|rsmi)
    - lib(sycl|ur_loader|hsa-runtime64|amdhip64|torch)\S{0,30} ~ version \W\w{1,40}[\d.]{0,10}' not found
    - unexpected pjrt_\w{1,60} size|jaxlib (is )?version ~ (requires|incompatible|newer than)|requires a libtpu version
  strong_hints:
    - no module named '(torch|torchvision|diffusers|transformers|huggingface_hub|pytorch_lightning|numpy)\.\w
    - no module named '(habana_frameworks\.torch|optimum|intel_extension_for_pytorch|ttnn|jax|jaxlib)\.\w
    - >-
      "'clip\\w{1,40}' object has no attribute"
    - cannot import name (?![^\n]{0,200}circular import)|no module named '(triton|accelerate|peft|torch_xla)\.\w
    - entry point ~ could not be located|runtimeerror. numpy is not available|does not recognize this architecture
    - peft backend is required|triton only support cuda ~ but got
  hints:
    - module '(torch|diffusers|transformers|huggingface_hub|numpy|accelerate|peft|triton|pil)[\w.]{0,60}' has no attribute(?! 'hpu')
    - unexpected keyword argument && diffusers|transformers|huggingface|hf_hub|accelerate|peft|from_pretrained|use_auth_token|weights_only
    - (unet2d|autoencoderkl|clip|stablediffusion|ddim|attnprocessor)\w{0,40}'? (object )?has no attribute
    - has been removed in ~ (torch|diffusers|transformers)
    - module '[\w.]{1,60}' has no attribute '(?!hpu')
    - (failed to import|could not import module) ~ (diffusers|transformers|clip|auto)
    - (torch|diffusers|transformers|huggingface.hub|accelerate|peft)\S{0,20} (\S{1,20} )?requires ~ (but (you have|found)|incompatible)
    - (requires?|need) ~ (upgrade|newer version of|latest version of) ~ (torch|diffusers|transformers|peft|accelerate)
    - nameerror. name '\w{1,40}' is not defined && transformers|diffusers|accelerate
    - (transformer\w{0,10}block|scheduler|pipeline|tokenizer|controlnetmodel)' object has no attribute
    - (require|need)s? ~ to upgrade torch|requires (py)?torch ?(>=|version) ?\d
    - not available in this library && tpu
    - getattr\(\). attribute name must be string && load_method|diffusers
    - (scheduler|clip\w{0,20}|attn\w{0,20}|attention\w{0,20}|unet\w{0,20}|hf_hub_download|snapshot_download)(\.\w{1,40})?\(\) got an unexpected keyword
    - module '?(torchvision|torch_xla|jax|xformers|safetensors|open_clip|pytorch_lightning|gradio|httpx|pydantic)[\w.]{0,60}'? has no attribute|module diffusers\S{0,40} has no attribute
    - (habana|synapseai|optimum.habana|gaudi software) ~ (has been validated for|version mismatch|versions? (does|do) not match)
    - program is tested to work with (torch|xformers)|tpu_legacy client is no longer available
    - (decode|encode|forward|__call__|sample|step)\(\) (takes (from )?\d{1,2} ~ positional arguments? but|missing \d required positional|got an unexpected keyword|got multiple values)
    - >-
      '\w{0,40}(block|attention|attn\w{0,20}|unet\w{0,30}|vae|compiledkernel|jitfunction|kernelmetadata|deviceproperties)' object has no attribute
    - keyword argument \w{1,40} was specified but unrecognised|'_opnamespace' '\w{1,40}' object has no attribute
    - torch\._(inductor|dynamo)\.config\.[\w.]{1,60} does not exist|(ptx \.version|unsupported \.version) ~ (does not support|current version)
    - failed to (deserialize|parse) ~ (stablehlo|vhlo|mosaic)|failed to create vhlo module
    - op type not registered|no kernel registered for ~ xrt
    - (torch|diffusers|transformers|optimum.habana|torch_xla|ipex)\S{0,20} ~ (requires|needs) ~ but ~ (is installed|was found)
  weak_hints:
    - (attributeerror|importerror|typeerror)\W && (site|dist)-packages.(diffusers|transformers|optimum|habana_frameworks|intel_extension_for_pytorch|torch_xla|jax|flax)\b
    - attributeerror. '?(module '?|type object '?)?(gaudi|flax|xla|ttnn|habana|_xlac)\w{0,60}
    - (not enough|too many) values to unpack && diffusers|lora_state_dict|transformers

- kind: version_skew
  title: A crash in native code
  cause: Compiled code crashed. Likely torch, an extension and the vendor's runtime come from releases that do not fit each other.
  fix: >-
    Install them in a new virtual environment, in the versions that the vendor lists together, and clear
    LD_LIBRARY_PATH. `python -X faulthandler` shows the call that crashed.
  weak_hints:
    - segmentation fault {1,30}\(core dumped\)|free\(\). invalid (pointer|size)|double free or corruption|windows fatal exception. access violation

- kind: missing_package
  title: "`No module named`"
  cause: A Python package that the program needs is not installed in the environment that runs it.
  fix: >-
    Activate the program's environment and install its requirements with `python -m pip`. The original scripts' `ldm`
    and `sgm` need `pip install -e .` in their checkout.
  phases: [import, load]
  signs:
    - no module named '?(torch|torchvision|torchaudio|torchsde|diffusers|transformers|accelerate|peft|huggingface_hub|safetensors|open_clip|clip|xformers|flash_attn|sageattention)(?![\w.])
    - no module named '?(ldm|sgm|taming|k_diffusion|omegaconf|einops|kornia|timm|cv2|pil|numpy|scipy|yaml|imwatermark|gradio|insightface|onnxruntime|sentencepiece|ftfy|bitsandbytes|pkg_resources)(?![\w.])
    - requires the \S{1,30} library but it was not found|make sure you have sentencepiece installed
    - no module named '(tensorflow|jax|jaxlib|flax|optimum|deepspeed|datasets|setuptools|distutils|packaging|loguru|optimum\.habana)'
  hints:
    - no module named '\w{1,40}' && custom_nodes|stable-diffusion-webui|comfyui
    - \.placeholder'> ~ cannot be loaded|_lazymodule\.__getattr__\.<locals>\.placeholder
  unless:
    - find_class|unpickler\.load

- kind: wrong_wheel_or_driver
  title: torch finds no GPU or no driver
  cause: This build of torch is not for the accelerator present, or the accelerator's driver is missing or too old.
  fix: >-
    Install the torch build for your hardware (CUDA for NVIDIA, ROCm for AMD, XPU for Intel) and its driver; in a
    container, pass the device through. Installing another package can silently replace torch. `sdgraph doctor`
    compares build and hardware; --device cpu runs without either.
  phases: [import, load]
  signs:
    - found no nvidia driver
    - driver ~ (is too old|version is insufficient)|driver/library version mismatch
    - unsupported display driver|forward compatibility was attempted
    - unable to open /dev/kfd(?! read-write. (permission|operation not))|/dev/kfd ~ no such file|rock module is not loaded
    - couldn't communicate with the nvidia driver
    - habanalabs ~ (driver|module) ~ not loaded
    - cuda driver is a stub library|unsupported toolchain
    - could not select device driver ~ gpu|unknown (or invalid )?runtime (specified|name.) (habana|nvidia)
  strong_hints:
    - number of (dpcpp|xpu|sycl) devices|xpu device count is zero|no device of requested type|can't initialize level zero
    - unexpected error from (cuda|hip)getdevicecount|(pi|ur_result)_error_device_not_found|ze_result_error_uninitialized
    - no module named '(habana_frameworks|torch_xla|ttnn|intel_extension_for_pytorch)(\.torch)?'|acquire failed\. no devices found
    - (failed to|could not|unable to|can't) initiali[sz]e (the )?(xpu|nvml|nvidia driver|cuda driver|hip runtime)|are you sure you have a\s{1,40}cuda build
    - ur_result_error_(uninitialized|invalid_platform|adapter_not_found)|ze_result_error_dependency_unavailable|no xpu devices
    - synnodevicefound|synstatus[ =]{1,3}\d{1,2} .no devices? found|synapse lib not loaded|habana ~ driver ~ not (installed|loaded)
    - no chips were detected|no (silicon|tenstorrent) devices? ~ (detected|found)|cannot locate libamdhip64|backend device '\w{1,10}' is not active
    - (cuda|hip)_?error_?(no_?device|insufficient_?driver|system_?driver_?mismatch)
    - (torch|pytorch) (is )?not (compiled|linked) with ~ (cuda|xpu|rocm|hip|mps)
    - no (cuda|hip|xpu|rocm)(-capable)? (gpus?|devices?) (are |is |were )?(available|detected|found)
    - cuda driver initialization failed|torch is not able to use (an? \w{1,10} )?gpu|attempting to deserialize object on a cuda device
    - no (tenstorrent )?chips detected|\b0 active drivers
    - no (available )?(habana|gaudi|hpu|tenstorrent) (devices?|cards?) ~ (found|available|detected)
    - nvidia-container-cli. ~ error
    - triton error .cuda.. device kernel image is invalid
  hints:
    - (cuda|xpu)\.is_available\(\) ~ (returns|is|gives) false
    - (torch|pytorch) ~ (does not|doesn't|can't|cannot) (see|detect|find) ~ (gpu|card)
    - cuda unknown error|(compiled|built) without (gpu|cuda) support|no cuda runtime is found|cuda setup failed
    - hsa_status_error_(not_initialized|incompatible)
    - hip error. the operation cannot be performed in the present state|(cuda|hip) error. (initialization error|system not yet initialized)
    - (xpu|hpu|hip|rocm)\S{0,20} (device |backend )?is not available|no supported devices found for platform|cuda-enabled jaxlib is not installed
    - hsa_status_error_out_of_resources && rocminfo|hsa_init

- kind: wrong_wheel_or_driver
  title: A runtime library cannot be loaded
  cause: A library that this build of torch needs is missing, or is not on the library path.
  fix: >-
    Reinstall torch with its dependencies in a new virtual environment, or install the library and add its folder to
    LD_LIBRARY_PATH. For Intel's extension, source oneAPI's setvars.sh. On Windows, install the Visual C++ runtime.
  phases: [import, load]
  signs:
    - lib(cu(da|dnn|blas|sparse|solver|fft|rand|pti|file)|nv|nccl|amdhip|hip|roc|miopen|hsa|ze_|sycl|mkl|ur_|pti|svml|imf|synapse|tt_metal|torch|c10)[\w-]{0,30}\.so ~ (cannot open|not found in)
    - lib(habana|hl-thunk|hlml|hcl|scal|tpu|pjrt|_?ttnn|ttmlir|intlng|irng|igc|opencl|ccl|umf|dnnl|rccl|amd_comgr|drm_amdgpu|mpi|python3)[\w.-]{0,30}\.so ~ (cannot open|not found in)
    - error relocating \S{0,200}torch|cannot enable executable stack
  strong_hints:
    - winerror (126|127|182|193|1114)\b && error loading \S[^\n]{0,240}(torch|rocm|cuda)
    - (could not|unable to|failed to) (load|locate) (dynamic )?(library )? ?(any of )?\W?(lib)?(cudnn|cublas|cudart|nvrtc|zlibwapi)
  hints:
    - dll load failed|cannot open shared object|glibc(xx)?_[\d.]{1,10}' not found && torch|_xlac|xformers|habana|ttnn
    - version \Wglibc(xx)?_[\d.]{1,10}' not found

- kind: wrong_wheel_or_driver
  title: pip finds no torch to install
  cause: The index likely has no wheel of that release for this Python version, operating system or processor.
  fix: Use a 64-bit Python version that the release supports, and the index URL from the vendor's installation page.
  phases: [import]
  signs:
    - (satisfies the requirement|no matching distribution found for) (torch|triton|xformers|intel.extension|habana|ttnn|libtpu)
    - \.whl is not a supported wheel on this platform

- kind: wrong_wheel_or_driver
  title: "Intel: `could not create an engine`"
  cause: oneDNN likely found no OpenCL driver for the GPU.
  fix: Install intel-opencl-icd beside the Level Zero driver, and unset OCL_ICD_VENDORS.
  devices: [xpu]
  signs:
    - could not (create|make) an engine

- kind: cuda_only_code
  title: The code asks for CUDA on another accelerator
  cause: The program or an add-on likely names CUDA outright, though this torch is built for another accelerator.
  fix: >-
    Find the last "cuda" in the traceback and put the model's device in its place, or remove that add-on. On Gaudi,
    PT_HPU_GPU_MIGRATION=1 redirects such calls.
  devices: [xpu, hpu, xla, tt, mps]
  strong_hints:
    - &cuda_elsewhere >-
      torch not compiled with cuda enabled|found no nvidia driver && \b(xpu|ipex|hpu|gaudi|habana|tpu|intel arc|arc [ab]\d{3})\b
  context: [*cuda_elsewhere]

- kind: gpu_arch_mismatch
  title: "`invalid device function`, `no kernel image`"
  cause: This build of torch, or of an extension, holds no kernels for the card's architecture.
  fix: >-
    Install a build that lists the card (`sdgraph doctor` shows both sides). On a Radeon, HSA_OVERRIDE_GFX_VERSION
    borrows a sibling's kernels: 10.3.0 for RDNA2, 11.0.0 for RDNA3.
  devices: [cuda]
  signs:
    - unable to find code object|invalid_isa|no compatible code objects
    - sm_\d{2,3}a? is not compatible|no longer supports this gpu|minimum (and maximum )?cuda capability supported
    - unsupported (gpu|hip|cuda) architecture
    - gfx\d{3,4}\w? (is )?(not supported|unsupported)
    - too old to be supported by the triton|gputoooldfortriton|(error|exception) ~ hipblaslt on an? unsupported arch
    - cu(blas|dnn)_status_arch_mismatch|unsupported (gpu )?target. '?gfx
    - is for sm\d{2,3}-sm\d{2,3}, but was built for
    - hipblas_status_arch_mismatch
    - requires \.target sm_\d|\.target sm_\d{2,3} or higher|requires nvidia sm\d|num_ctas > 1 not supported on|computecapability not supported
    - (cannot find|no) ~ (code object|\.hsaco|tensile ?library) ~ gfx\d
    - no_?binary_?for_?gpu|no_?kernel_?image|no kernel image
  strong_hints:
    - invalid device function|invalid_?device_?function
    - (cannot read|could not load) ~ tensilelibrary|tensilelibrary ~ (no such file|illegal seek|for gpu arch)
    - device kernel image is invalid|hiperrorinvalid(image|kernelfile)|cudaerrorinvalid(ptx|kernelimage)
    - sm_\d{2,3}a?' is not (defined|a recognized)|invalid value for --gpu-architecture
    - not a recognized processor for this target|invalid target id|rocblas_status_(arch_mismatch|excluded_from_build)
  hints:
    - segmentation fault|sigsegv && libamdhip64|\bgfx\d|rocm
    - (requires?|only supported (on|for)|only supports?) ~ (compute capability|sm_?\d\d|ampere|hopper)|failed to execute cutlass gemm|cutlass ~ arch(itecture)? mismatch
    - hip error. shared object initialization failed|hiperrorsharedobjectinitfailed
    - could not initialize tensile (library|host)|hip error. (invalid kernel file|invalid device symbol|named symbol not found)

- kind: rocm_igpu_selected
  title: ROCm picked the integrated GPU
  cause: ROCm sees the processor's integrated GPU beside the discrete card, and has no kernels for it.
  fix: >-
    Show ROCm only the discrete card, with HIP_VISIBLE_DEVICES set to its number (`sdgraph doctor` prints it). If it
    still crashes, turn the integrated GPU off in the BIOS.
  devices: [cuda]
  environment: {integrated_beside_discrete: "yes"}
  strong_hints:
    - >-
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
  cause: Gaudi's graph compiler could not build the graph, most likely because it has no kernel library.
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
  unless:
    - synnodecreatewithid failed

- kind: hpu_lazy_mode
  title: "Gaudi: HPU graphs need lazy mode"
  cause: Gaudi's bridge is in the wrong mode or was not loaded. HPU graphs need lazy mode; torch.compile needs eager mode.
  fix: >-
    Set PT_HPU_LAZY_MODE=1 before torch is imported, use Intel's build of torch, and import habana_frameworks.torch
    before touching torch.hpu. For torch.compile or upstream torch set PT_HPU_LAZY_MODE=0. Collectives in a graph also
    need PT_HPU_ENABLE_LAZY_COLLECTIVES=1.
  signs:
    - (available|supported|works?) ~ in lazy mode only|only (available |supported )?in lazy mode|not supported in lazy mode
    - hpu.?graph ~ (not supported|unsupported|not available) ~ eager|hpu.?graphs? ~ requires? ~ lazy
    - collective nonsfg is not supported
    - pt_hpu_lazy_mode ~ (must|should|needs to) be|(requires?|please set) ~ pt_hpu_lazy_mode
    - not supported with new eager mode
    - wrong pt plugin library loaded|pt_hpu_enable_lazy_collectives ~ required|not supposed to be used in lazy mode
  strong_hints:
    - has no attribute '(hpu|hpugraph|wrap_in_hpu_graph)'|no module named 'torch\.hpu'
    - not linked with support for hpu|invalid backend. 'hpu_backend|cannot import name '(hpugraph|wrap_in_hpu_graph)'
  hints:
    - gethblazytensor for a non lazy tensor|hpu.?graphs? ~ (with|and) ~ torch\.compile ~ not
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
    - another\sprocess is already holding|noc address of a hugepage does not match|libtpu ~ (already in use|lockfile)
    - /dev/accel\d ~ operation not permitted
    - synstatus[ =]{1,3}\d{1,2} .device (is )?(busy|already acquired)|permission_denied. open\(/dev/accel|ze_result_error_not_available
    - tpu is already in use|failed to allocate tlb window|tt_tlb_alloc failed
  unless:
    - acquire failed\. no devices found
