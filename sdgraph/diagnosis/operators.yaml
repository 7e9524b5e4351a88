# The fields and the pattern syntax are described in catalogue.py.
- kind: missing_operator
  title: The device lacks an operator
  cause: This build of torch has no kernel for the operator on this device.
  fix: >-
    Upgrade torch and torchvision, or run that stage on the host (--vae_device cpu, --text_device cpu, --solver_device
    cpu). PYTORCH_ENABLE_MPS_FALLBACK=1 and PYTORCH_ENABLE_XPU_FALLBACK=1 do so for single operators.
  signs:
    - not currently (implemented|supported) for the \w{1,12} device
    - is not yet supported on hpu
    - conv(transpose)? ?3d is not supported on mps|device type \w{1,12} is not supported for
    - (operator|op) '?aten::[\w.]{1,60}'? ~ not (currently |yet )?(implemented|supported)|computation on xpu is not implemented|xlasymnodeimpl ~ has not been implemented
  strong_hints:
    - could not run '\w{1,30}::[\w.]{1,80}' with arguments(?! from the 'meta)|missingoperatorwith(out)?decomp
    - dispatchstub. (unsupported device|missing kernel)
  hints:
    - (aten op|operator) fallback from xpu to cpu|op\(s\) not lowered|not (yet )?(implemented|supported) (on|for|in) (the )?(hpu|xpu|xla|pytorch/xla|rocm)\b
  unless:
    - xformers::|falling back to cpu

- kind: attention_kernel
  title: No attention kernel fits
  cause: The chosen attention library (xformers, FlashAttention or one of torch's) has no kernel for this build, device or precision.
  fix: >-
    Let torch choose its attention: turn xformers and FlashAttention off, and don't restrict sdpa_kernel. Or install the
    library's build for your torch and card.
  signs:
    - no operator found for ~ attention|xformers wasn't buil[dt] with
    - no available kernel\. {1,2}aborting|no viable backend for scaled_dot_product_attention|cutlass[fb]. no kernel found
    - expected is_sm\d\d ~ to be true
    - &flash_limit flash.?attention ~ only supports?
    - not compiled with sycltla
  strong_hints:
    - no execution plans support the graph|(no such operator|could not run) '?xformers
  hints:
    - (flash|memory.efficient|mem.efficient) attention ~ (not compiled|was not compiled|still experimental|kernel not used)|not compiled with (flash|memory efficient) attention
    - aotriton ~ (fail|error|not support|only support)|fusedsdpa ~ (not support|unsupported)
  context: [*flash_limit]

- kind: kernel_library_failure
  title: cuDNN, cuBLAS or MIOpen fails
  cause: >-
    The vendor's kernel library failed without saying why. Likely it has no working kernel for this card and shape, does
    not fit torch's build, or found too little free memory.
  fix: >-
    Try a smaller --H and --W to rule out memory. Then upgrade torch and the driver, and take other copies of the library
    off LD_LIBRARY_PATH. On ROCm, delete ~/.cache/miopen and try MIOPEN_FIND_MODE=FAST.
  devices: [cuda]
  hints:
    - (cudnn|cublas|hipblas|rocblas|miopen)_?status_?(internal|unknown|execution|not_?init|not_?supp|not_?impl|bad_?param|mapping|invalid|sublibrary)
    - cudnn (frontend )?error|miopen error|(get|find) was unable to find an engine|no suitable algorithm was found
    - miopenstatus(badparm|unsupportedop|gpuoperationsskipped)|rocblas_status_(invalid|not_implemented)|(cufft|hipfft|cusolver)_\w{0,10}(internal_error|exec_failed)
    - miopen ~ (code object build failed|no invoker was registered|no solver found|forward convolution cannot be executed)|hiprtc_error_compilation
    - (rocblas|hipblaslt|rocblaslt) error|hipblaslt ~ no (valid )?solution
    - miopen\S{0,8} (error|warning) ~ (sqlite_db|memvfs)|miopen\(hip\). error
  weak_hints:
    - \b(cudnn|cublas|hipblas|hipblaslt|rocblas|miopen|hipsparse|cusparse|hipsolver)_?status_?(?!success)[a-z]

- kind: device_memory_fault
  title: A kernel touched memory that it does not own
  cause: >-
    A kernel faulted on the device. It is likely a bug in the driver or a library, an index out of range, or on a Radeon
    a wrong HSA_OVERRIDE_GFX_VERSION.
  fix: >-
    Start a new process with --debug, which stops at the kernel at fault. Try --backend eager, a smaller size, or
    another release of torch and the driver.
  devices: [cuda]
  signs:
    - memory access fault by gpu|hsa_status_error_(memory_(aperture|fault)|exception)|device-side assert triggered
    - illegal memory access|illegal instruction was|error. (misaligned address|unspecified launch failure)|(cuda|hip)_?error_?(illegal|launch_?fail)
    - hsa_status_error_illegal_instruction|amdgpu ~ page fault|gcvm_l2_protection_fault
  weak_hints:
    - queue 0x\w{1,16} aborting with error|hsa_status_error\b
  unless:
    - \breplay && illegal memory access|misaligned address|unspecified launch failure

- kind: device_mismatch
  title: Tensors are on different devices
  cause: An operator got tensors from two devices. Part of the model, an input or the random generator was left behind.
  fix: >-
    Move the whole pipeline and its inputs to one device, after loading any add-on, and turn offloading off to see
    whether it is at fault.
  signs:
    - (to|must|should) be on (the )?same device|on the same device as the indexed tensor|found (at least )?two (different )?devices
    - device type for generator but found|cannot generate a \w{1,8} tensor from a generator of type
    - input tensor is not an xla tensor|tensor ~ is on cpu, but expected
    - input type \(torch\.(float|half|bfloat16)tensor\) and weight type \((torch\.(cuda|xpu)|mps|hpu|xpu)
    - input type \((torch\.(cuda|xpu)|mps|hpu|xpu)[\w.]{1,20}\) and weight type \(torch\.(float|half|bfloat16)tensor
    - got a non-hpu tensor|expected all tensors to be on the hpu device|habana fusion needs all tensors|must be an? (xpu|cuda) tensor|on the same xpu device
    - is not on the expected device|unhandled faketensor device propagation|input is not an xla tensor
    - expected (all tensors ~ to be )?xla tensor|expected ~ to be (an? )?xpu( tensor)?, but got|but got ~ is on \w{1,6}(.\d)?, different from other tensors
  strong_hints:
    - pointer argument ~ cannot be accessed from triton|check failed. xtensor
    - placeholder storage has not been allocated on mps
  hints:
    - cannot copy out of meta tensor|doesn't reference xpu device memory

- kind: dtype_mismatch
  title: Tensors are in different precisions
  cause: An operator got tensors of two precisions. Part of the pipeline, often the VAE or an add-on, was loaded in another one.
  fix: Load every part in the same precision, and cast the inputs to it. --precision full avoids the mix.
  signs:
    - input type \( ~ and (bias|weight) type \( ~ should be the same|(must|to) have the same dtype
    - expected scalar type (half|float|bfloat16|double) but found (half|float|bfloat16|double)|found dtype \w{1,10} but expected
    - mixed dtype \(cpu\)|input types 'tensor<\S{0,40}f(16|32)> ~ not broadcast compatible
    - both operands must be same (d)?type|floating point types of different precisions in
    - expected ~ to have the same dtype|expected query, key, and value to have the same
  strong_hints:
    - requires the same element type for all operands|input and output must have the same element type

- kind: inference_mode
  title: "`inference tensor`"
  cause: A tensor made under torch.inference_mode reached code that edits or tracks it, as torch_xla and the compilers do.
  fix: Use torch.no_grad instead, both when loading the model and when calling it.
  signs:
    - (version_counter for|update to|=true on) inference tensor|inference tensors (do not track|cannot be saved)

- kind: picture_size
  title: The picture's size does not divide
  cause: The width or height is likely not a multiple of what the model needs, so two of its feature maps differ in size.
  fix: Make --H and --W multiples of 64, and give input pictures and masks the same size.
  signs:
    - (height|width)\W ~ (have to|has to|must|should) be (divisible by|(a )?multiples? of) \d
  hints:
    - sizes of tensors must match except in dimension 1\b
    - size of tensor a \(\d{2,4}\) must match the size of tensor b \(\d{2,4}\) at non-singleton dimension [23]\b

- kind: prompt_too_long
  title: The prompt is longer than 77 tokens
  cause: The text encoder takes 77 tokens, and the program neither cut the prompt nor split it.
  fix: Shorten the prompt, or use a program that encodes long prompts in pieces.
  signs:
    - must be less than max_position_embeddings
  strong_hints:
    - must match the size of tensor b \(77\) at non-singleton dimension 1

- kind: tensor_too_large
  title: A tensor is too large for a kernel
  cause: A kernel was likely given more elements than it can index or launch.
  fix: Lower --n_samples or --H and --W, or decode in tiles.
  signs:
    - canuse32bitindexmath|must fit into 32-bit index|ndarray ~ > (2\*\*3[12]|int_max)|less than int_max elements
    - (input|output|weight) tensor is too large|tensor too large or too many|provided range ~ (out of integer limits|does not fit in int)
  hints:
    - (cuda|hip) error. invalid configuration argument
    - (ze|ur|pi)_(result_)?error_invalid_(work_group_size|global_work_size|global_width)|(cuda|hip)errorinvalidconfiguration

- kind: xla_buffer_deleted
  title: "XLA: a tensor's buffer is gone"
  cause: A tensor's data is no longer on the device. Likely an earlier step failed, or the buffer was given to a step's output.
  fix: >-
    Look for an earlier error. Otherwise call torch_xla.sync() before reading the tensor, clone what must outlive a step,
    or set XLA_ENABLE_PARAM_ALIASING=0.
  devices: [xla, tt]
  signs:
    - buffer with shape ~ is (deleted|null)|buffer has been deleted or donated|pjrt buffer is null in|donation requested for invalid buffer
    - while an async operation is in flight|xlatensor does not have data handle|check failed. ~ (hasvalue\(\)|tensor_data\b)
