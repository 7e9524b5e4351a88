# The fields and the pattern syntax are described in catalogue.py.
- kind: out_of_memory
  title: Out of memory
  cause: The model and its intermediate results do not fit in the device's or the host's memory.
  fix: >-
    Lower --n_samples or --H and --W, use --precision bf16 or fp16, and stop other programs that use the device.
    --backend eager keeps no graphs or prepacked weights in memory.
  signs:
    - out.of.(device.|host.|gpu.)?memory(?!-safe)|outof(device|host)?memory|\b_?(array)?memoryerror
    - (can't|cannot|can not|could not|couldn't|unable to|failed to) allocate ~ (memory(?! in static tls)|bytes|[kmg]i?b\b|buffer|workspace)
    - not enough (gpu |video |free |device ){0,2}(memory|vram)|insufficient (device |gpu )?memory|defaultcpuallocator
    - (memory|workspace) allocation ~ fail
    - (cuda|hip)errormemoryallocation|rocblas_status_memory_error
    - resource.?exhausted ~ (alloc|memory|hbm)
    - paging file is too small|\boom.?kill|not enough space to allocate
    - (os error|winerror) 1455\b|allocation on device( \d|\s?$)|resource_exhausted ~ attempting to reserve
    - dnnl_out_of_memory
    - synfailedtoallocatedevicememory|(synstatus|status)[ =:]{1,3}\d{1,2} .failed to allocate
    - exceeded (hbm|vmem) capacity|error allocating device buffer|hipmalloc ~ fail|enforce fail at (cpuallocator|alloc_cpu)
  strong_hints:
    - native api returns. -[456] |ze_result\w{0,10}\W{1,4}0x7000000[23]\b
    - (ur_result|pi|ze_result|hsa_status)_error_out_of_resources|could not create a (memory|primitive)(?! desc)
    - \bmalloc ~ failed|synoutofresources|invalid buffer size. \d|get_temporary_buffer failed|bad_alloc|bad allocation
    - allocation (of size|failed for size)|pt_devmem ~ alloc
    - (cublas|cudnn|hipblas|cusolver|cufft|miopen)_?(status)?_?alloc_?failed
  hints:
    - ^killed$|\d killed {1,40}\S{0,80}(python|sdgraph)|exit(ed with)? (code|status):? (137|-9)\b|sigkill|killed by signal 9
    - \boom\b ~ (error|when|while|during|at|on)\b|(hit|got|get|getting|cuda|gpu) (an )?oom\b|could not execute a primitive
    - unable to find a valid cudnn algorithm
    - resource_exhausted && xla|tpu|statusor
    - defragmentation ~ (fail|cannot be started)|all possible device memory handles
  unless:
    - java\.lang\.outofmemory|javascript heap

- kind: xpu_alloc_limit
  title: "Intel Arc: one allocation above 4 GB"
  cause: One tensor, usually attention's, is larger than the 4 GB that this Intel GPU can allocate at once.
  fix: Lower --H and --W or --n_samples, or use --precision fp16, so that attention needs smaller blocks.
  signs:
    - &block_above_limit >-
      (allocat\w{1,3}|memory block|buffer) ~ (larger than|greater than|more than|exceed\w{0,3}|above|over) (the )?4 ?gi?b
      && can ?not|can't|error|fail|unable
    - exceeds ~ max_?mem_?alloc_?size
  strong_hints:
    - (ze_result|ur_result|pi)_error_(unsupported_size|invalid_buffer_size)
  hints:
    - 4 ?gi?b (allocation )?(limit|cap)\b && \barc\b|xpu|a770|a750|ipex
  context: [*block_above_limit]

- kind: device_hang
  title: The run hangs, or the device is lost
  cause: The device stopped answering, likely through a driver fault or a watchdog. On Intel GPUs it can mean that memory ran out.
  fix: >-
    Reset the device and continue with --resume. --debug records where it stopped. If it was only slow, raise
    --step_timeout or --capture_timeout.
  restart: true
  signs:
    - error_device_lost|device (was |is )?lost\b|gpu hang|gpu has fallen off the bus|hw exception by gpu
    - launch timed out and was terminated|(cuda|hip)_?error_?launch_?time_?out|dxgi_error_device_(hung|removed)
    - ring \w{1,20}(\.\d){0,2} timeout|amdgpu ~ gpu reset|kiogpucommandbuffercallbackerror(hang|timeout)
    - device timeout|potential hang detected|no progress error|timeout waiting for ~ (cores?|device|arc|ethernet)\b
    - appears hung|(should reset the board|board should be reset)|memory barrier timed out|never acked barrier
    - gpu device instance has been suspended|gpu will not respond to more commands
    - ze_result_error_device_requires_reset|ze_result\w{0,10}\W{1,4}0x70000001\b|mes failed to respond|syndevicereset
    - read 0xffffffff (from|over) (pcie|arc)
  hints:
    - >-
      \b(hangs?|hanging(?! from| on a| over)|hung(?! up)|freez(es?|ing)|froze|frozen at|stuck|stall(s|ed)?|deadlock\w{0,2}|unresponsive|never (returns|finishes|completes)|stop(s|ped) (responding|answering))\b
      && \b(gpu|hpu|xpu|tpu|device|board|card|unet|matmuls?|sampl\w{2,3}|denois\w{1,3}|diffusion|sdxl|n150|n300|wormhole|tenstorrent|tt.metal|ttnn|gaudi|cuda|rocm|step \d|replay|capture|inference|generat\w{1,3})\b
    - \b(hangs?|hung|freezes|froze|stalls|stuck) ~ (forever|indefinitely|no (output|error|message|progress)|without (an |any )?(output|error|message))
    - di/dt|no progress (for|in|after) \d
    - synapse detected a device critical error|waiting for hpu execution failed|compute or dma timeout|engine reset. engine_class|timedout job
    - aborted. session \w{1,20} is not found|unavailable. (socket closed|connection reset)|core halted unexpectedly && xla|tpu|xrt
  phases: [capture, replay]
  weak_hints:
    - synstatus[ =]{1,3}\d{1,2} .(device reset|timeout)|syn(stream|event|device)synchronize ~ fail

- kind: unsupported_dtype
  title: The device lacks a number format
  cause: The device has no kernel for this precision. MPS and Arc lack float64, Gaudi2D multiplies only in bf16, and older hardware lacks fp8, bf16 or fp16.
  fix: >-
    Choose another --precision: bf16 on Gaudi, fp16 on MPS, full on a CPU or an older GPU. --solver_device cpu keeps
    the sampler's arithmetic off the device.
  signs:
    - (doesn't|does not|do not) (natively )?support ~ \b(b?float(16|64)|bf16|fp16|fp64|double|half)\b(?! (quot|click))
    - \b(b?float(16|64)|bf16|fp16|fp64|double|half)'? (data ?type |type |dtype |precision )?(is |are )?(not supported|unsupported|only supported)
    - required aspect fp(64|16)|uses-fp64-math|convert ~ to the mps backend but it does not have support
    - feature '\S{0,20}bf16\S{0,10}' requires
    - \bfp8\w{0,8} (data type )?(is )?not supported|_scaled_mm is only supported on|(bf16|bfloat16) is only supported on
    - use \W?(int4|fp4)\W? quantization for
    - complex datatype is not supported on hpu|type fp8\w{1,8} not supported
    - not implemented for '(float4\w{0,12}|complex\w{0,10})'|double type is not supported|fp64 ~ (not|isn't) supported
  strong_hints:
    - synnodecreatewithid failed for node. \w{0,20}(gemm|convolution)|unsupported (scalar ?type|dtype|data ?type)
    - unexpected type fp8|unsupported cast operation|(xla|scalar|tensor) type not supported|unsupported synapse type
    - not implemented for '(half|bfloat16|double|float8\w{0,10}|complexhalf)'
  hints:
    - x64 element types|(f64|c128) is not supported|conversion from/to f8\w{1,10} is only supported
    - compilationerror && \bfp8e\d|float8_?e\d

- kind: device_hang
  title: A Tenstorrent board hangs
  cause: The board stopped answering. Power transients (di/dt) in large matmuls are a likely cause.
  fix: >-
    Reset it with `tt-smi -r`, and continue with --resume; throttling matmuls also helps. If it was only slow, raise
    --step_timeout or --capture_timeout.
  devices: [tt]
  restart: true
  signs:
    - (tenstorrent|wormhole|blackhole|tt.metal|ttnn|tt-smi|\bumd\b) && \bhang(s|ing)?\b|\bhung\b(?! up)|device timeout|should be reset|should reset|never acked
    - (tenstorrent|wormhole|blackhole|tt.metal|ttnn|tt-smi|\bumd\b) && timeout ~ waiting for ~ \b(cores?|device|arc|ethernet)\b
  context:
    - tenstorrent|wormhole|blackhole|tt.metal|ttnn|tt-smi|\bumd\b

- kind: worker_frozen
  title: A worker on the CPU goes silent
  cause: The worker did nothing for too long. Likely it was suspended, the machine is swapping or overloaded, or the step is just slow.
  fix: The failure report shows where it stopped. If it was only slow, raise --step_timeout or --capture_timeout.

- kind: killed_from_outside
  title: A worker is killed from outside
  cause: >-
    Another program killed the worker; the kernel counted no kill for lack of memory. Likely it was a person, a job
    scheduler, or a memory watchdog such as earlyoom or systemd-oomd.
  fix: If that was not intended, look in the system's log for who sent the signal.

- kind: nan_in_float32
  title: NaN in float32 or bfloat16
  cause: These types hardly ever overflow. Likely the checkpoint or a LoRA holds NaN, or a strength is far too high.
  fix: Try without LoRAs and at lower strengths, and compare the checkpoint's hash with the published one.
  signs:
    - gave nan or infinity (even )?in (float32|bfloat16|mixed)

- kind: fp16_nan
  title: Black pictures, or NaN
  cause: A value overflowed float16 and became NaN, which is saved as black. Some VAEs, SD 2's attention and GTX 16 cards do this.
  fix: Use --precision bf16 or --precision full, or give a VAE that is safe in float16 with --vae.
  phases: [output, replay]
  strong_hints:
    - nansexception|tensor with (all )?nans|invalid value encountered in cast
    - (vae|unet|latents?|decoder|attention|image|picture) ~ (produced|contains?|returned|gave|has|are|is|outputs?) (all |only )?(nans?|non-finite)\b
    - \b(nans?|non-finite)( or inf)?( values)? (was |were )?(detected |found |produced )?in (the )?(vae|unet|latent|image|decoded|attention)
  hints:
    - \b(all|pure|completely|solid|fully|totally|entirely|just|only|gives?|get|getting|got|produc\w{1,3}|generat\w{1,3}|outputs?|saves?|returns?)[ -](an? )?(black|green)[ -](image|picture|output|square|png|frame|result)
    - (image|picture|output|result|png|sample)s? ~ (is|are|was|were|comes? out|came out|turns?|turned)( out)? (\w{1,12}[ -]){0,2}black\b(?! and)
    - black (image|picture|output|square) && no error|instead|fp16|float16|half|vae|gtx|\b768|diffusion|\bsd
    - (?<!no )\bnans?\b && fp16|float16|half.precision && vae|unet|latent|diffusion|image
  unless:
    - nsfw content was detected
    - gave nan or infinity (even )?in (float32|bfloat16|mixed)

- kind: safety_checker
  title: The safety checker blacked the picture out
  cause: The pipeline's safety checker replaced the picture with a black one.
  fix: Try another seed or prompt. Very small or noisy pictures often set it off by mistake.
  phases: [output]
  signs:
    - nsfw content was detected

- kind: disk_full
  title: The disk is full
  cause: A disk or a quota is full.
  fix: Free some space, or move the output (--outdir) and the download cache (HF_HOME) to a larger disk.
  signs:
    - no space left on device|not enough (free disk )?space (on the disk|to download)|disk quota exceeded|errno 27. file too large
