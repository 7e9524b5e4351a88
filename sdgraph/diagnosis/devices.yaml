# The fields and the pattern syntax are described in catalogue.py.
- kind: device_permission
  title: No permission to open the device
  cause: This user may not open the device's files in /dev.
  fix: >-
    Join the groups that own them (`sudo usermod -aG render,video $USER`) and log in again. In a container, pass the
    devices through and add the host's group numbers with `docker run --group-add`.
  phases: [import, load]
  signs:
    - >-
      /dev/(kfd|dri|nvidia|tenstorrent|hl\d|accel/) ~ (permission denied|operation not permitted)|permission denied ~ /dev/(kfd|dri|nvidia|tenstorrent|hl\d|accel/)
    - not (a )?member of ~ (video|render) ~ group|nvml. insufficient permissions|(ze|ur)_result_error_insufficient_permissions

- kind: device_permission
  title: "ROCm: `No HIP GPUs are available`"
  cause: >-
    This is a ROCm build of torch, and it can open no GPU. Most likely the user may not open /dev/kfd; otherwise the
    driver is missing, or the container was not given the device.
  fix: >-
    Run `rocminfo`. If it is denied, run `sudo usermod -aG render,video $USER` and log in again. Give a container
    /dev/kfd and /dev/dri, and check HIP_VISIBLE_DEVICES.
  devices: [cuda]
  phases: [import, load]
  signs:
    - &no_hip_device no hip gpus are available|no rocm-capable device|hiperrornodevice|tensile host. no devices found
  context: [*no_hip_device]
  unless:
    - /dev/kfd ~ no such file|rock module is not loaded

- kind: device_index
  title: "`invalid device ordinal`"
  cause: The program asked for a card with a number that this process does not see.
  fix: >-
    Cards are numbered from 0 among those that CUDA_VISIBLE_DEVICES, HIP_VISIBLE_DEVICES or ZE_AFFINITY_MASK leave.
    `sdgraph doctor` lists them.
  signs:
    - (cuda|hip)_?error_?invalid_?device\b|device < num_gpus|device index (is )?out of range
    - invalid device index|device index ~ (is )?out of (range|bounds)|cannot access ~ device ~ only \d{1,2} (are |is )?available
  strong_hints:
    - invalid device (ordinal|id\b)
  unless:
    - unexpected error from (cuda|hip)getdevicecount

- kind: forked_process
  title: The device was opened before a fork
  cause: The process was forked after the device was opened, and a forked child cannot use it.
  fix: Start child processes with multiprocessing's "spawn" method, or fork before anything touches the device.
  signs:
    - cannot re-initialize \w{1,8} in forked subprocess

- kind: device_firmware
  title: The card's firmware is too old, or did not start
  cause: The card did not come up, likely because its firmware did not start or does not fit the driver.
  fix: >-
    Reset the card (`tt-smi -r`, or reload the habanalabs module), or power-cycle the host. Then install the firmware
    and kernel driver that the vendor lists for your software release.
  phases: [import, load]
  signs:
    - \b(firmware|fw|kmd) (bundle )?version ~ (mismatch|is older than|too old|not supported|unsupported|must be at least)
    - (unsupported|incompatible) (firmware|fw|kmd)\b|requires (kmd|firmware) version|firmware startup error
    - \b(arc|firmware|fw) ~ (not (yet )?(booted|started|ready)|failed to (boot|start|load)) && \barc (fw|core|firmware)|tenstorrent|tt.smi|\bumd\b|habanalabs
    - (dram|eth) training ~ (timed out|failed)|chip initialization failed|failed to initialize fw
    - habanalabs ~ (failed to (initialize|load firmware|communicate)|not usable)
    - requires kmd (version )?\d|eth core heartbeat check failed|not recognized by arc firmware|device has no bar\d uc mapping
  hints:
    - did not find edge with expected number|chips with differing architectures|bar\d( uc)? mapping failed|fw ~ mismatch ~ eth
    - waiting for active ethernet core ~ to become active|(mesh graph|mgd) ~ could not fit|ethernet links? ~ (missing|down|not trained)

- kind: xpu_igpu_selected
  title: "Intel: `could not create a primitive`"
  cause: >-
    oneDNN could not build a kernel. On an Arc card the likely cause is an integrated GPU that is visible beside it, or
    else an old driver. On a CPU it means that memory ran out.
  fix: >-
    Turn the integrated GPU off, or show only the card with ONEAPI_DEVICE_SELECTOR=level_zero:N (`sycl-ls` lists the
    numbers), and update the driver.
  devices: [xpu]
  signs:
    - could not create a primitive(?! desc)
  context:
    - \bxpu|\barc\b|ipex|\buhd\b|\biris\b
  unless:
    - out.of.(device.|host.)?memory|allocate memory|bad_alloc

- kind: hpu_tensor_cache
  title: "Gaudi: `Empty tensor optional`"
  cause: An HPU graph read a tensor that had been freed, likely one edited in place while the graph's tensor cache was off.
  fix: >-
    Keep the tensor cache on (unset PT_HPU_DISABLE_TENSOR_CACHE, don't pass disable_tensor_cache=True), or use the
    out-of-place operator. --backend eager needs no HPU graph.
  devices: [hpu]
  phases: [capture, replay]
  signs:
    - empty tensor optional|neither storage attached to input tensor|validatesyncinputtensors tensor_data is empty
    - no storage tensor attached to lazy tensor|lazy tensor doesn't has a storage|getlazytensordataptr doesn't have

- kind: xla_setup
  title: "XLA: the runtime does not start"
  cause: torch_xla could not start its runtime, likely because of its variables, a missing libtpu, or a device used too early.
  fix: >-
    Install `torch_xla[tpu]` in torch's version and set PJRT_DEVICE=TPU. On a single host unset TPU_PROCESS_ADDRESSES
    and XRT_TPU_CONFIG. Spawn processes before anything touches the device.
  devices: [xla]
  phases: [import, load]
  signs:
    - runtime is already initialized|pjrt_device is not set|unknown pjrt_device|missing xla configuration
    - tpu initialization failed|failed to get global tpu topology|(failed to (open|load)|could not load) ~ libtpu
    - initializecomputationclient ~ only be called once|unable to initialize backend 'tpu'|no (tpu|jellyfish) devices? found
    - failed to initialize pjrt client|can only initialize the xlacoordinator once|dynamic plugins after xla runtime is initialized
    - (failed to establish|could not establish) slicebuilder|expected \d{1,3} worker addresses|tpu platform initialization failed|unsupported nprocs
    - please enable spmd via|invalid device specification|xla_use_spmd ~ (must|should) be set
  hints:
    - failed to (connect to all addresses|get tpu (env|metadata))|could not get tpu ~ metadata && tpu|xla
    - defaulting to pjrt_device=cpu|pjrt_api not found|(libtpu\.so|tpu library) ~ not found|cannot replicate if number of devices
    - unimplemented. method ~ not implemented && session|xrt|tpu|xla
  weak_hints:
    - \b(unavailable|deadline.exceeded|permission.denied|not.found)\W && tpu_worker|libtpu|pjrt|xrt_|mesh_service|tpu_driver
  unless:
    - /dev/(accel|vfio) ~ (busy|not permitted)|already in use

- kind: tt_hugepages
  title: "Tenstorrent: no huge pages"
  cause: The driver could not get the 1 GB huge pages that it shares with the card.
  fix: >-
    Install tenstorrent-tools, start tenstorrent-hugepages.service and reboot. Mount /dev/hugepages-1G in a container.
  devices: [tt]
  phases: [import, load]
  strong_hints:
    - &no_hugepages >-
      (mapping|opening) a hugepage failed|insufficient numhugepages|(increase|sufficient) number of hugepages|hugepages must be|failed to pin pages for|no huge ?page mount|hugepage file has zero size|required for sysmem without hugepages
  hints:
    - hugepages? ~ (fail|not found|not available|no such file)|failed to (allocate|map) ~ (hugepage|sysmem)|with iommu disabled
  context: [*no_hugepages]

- kind: tt_trace_region
  title: "Tenstorrent: the trace region is too small"
  cause: The trace is larger than the region that was reserved for it when the device was opened.
  fix: Open the device with a trace_region_size above the size in the message, or lower --n_samples.
  devices: [tt]
  phases: [capture]
  signs:
    - allocated for trace region|<= trace_region_size|trace (region|buffer)s? ~ (too small|exceeds)

- kind: tt_l1_overflow
  title: "Tenstorrent: an operator does not fit in L1"
  cause: An operator's circular buffers and the tensors kept in L1 need more than a core's L1 memory.
  fix: >-
    Lower --H and --W or --n_samples. In ttnn code, keep tensors in DRAM, free those in L1 early or use smaller blocks;
    if the message names L1_SMALL, open the device with a larger l1_small_size.
  devices: [tt]
  signs:
    - &l1_full >-
      clash with l1 buffers|beyond max l1 size|circular buffer size ~ exceeds|not enough space ~ \bl1(_small)?\b
  context: [*l1_full]

- kind: tt_op_constraint
  title: "Tenstorrent: an operator refuses its input"
  cause: A ttnn operator's own check failed. Likely it does not support this shape, layout, sharding or core grid.
  fix: >-
    Use the size and the card that the model was tuned for. The `info:` line names the rule. With tt-xla, lower the
    optimisation level.
  devices: [tt]
  hints:
    - tt_(fatal|throw) @ \S{0,200}(/operations/|/op_library/)
    - tt_(fatal|throw|assert) ~ (/ttnn/|_op\.cpp|_operation\.cpp|_factory\.cpp|tensor_(spec|layout)\.cpp)|\w_(op|device_operation)\.cpp:\d{1,5}. ~ (==|<=|>=)
    - (act|out|in0)_(sub)?block_[hw] ~ (must|should)|per_core_[mn] ~ (must|should)|(shard (shape|spec|grid|width|height)|core grid|number of shards) ~ (must|should|exceed)
    - must be ~ (tile.aligned|tilized|tile.sized|(multiple of|divisible by) tile|(tile|row.major) layout|(height|width|block).sharded)
    - ttnn\.\w{1,40}. ~ (must|unsupported|not supported|only support)|incompatible function arguments && ttnn
    - tt_fatal && must be|must have|not supported|unsupported|only support|invalid subtile broadcast
  weak_hints:
    - \btt_(fatal|throw|assert)\b

- kind: tt_setup
  title: "Tenstorrent: tt-metal cannot find its files"
  cause: tt-metal builds its kernels as it runs, and cannot find their sources or its compiler.
  fix: >-
    Point TT_METAL_RUNTIME_ROOT (in older releases TT_METAL_HOME) at the tt-metal that is installed, and install the
    SFPI compiler of that release.
  devices: [tt]
  phases: [import, load]
  signs:
    - (tt_metal_(home|runtime_root)|arch_name) ~ (is not set|not defined|must be set)|(set|provide) tt_metal_(home|runtime_root) ~ env
    - root directory is not set && tt_fatal|tt_throw|rtoptions
    - sfpi ~ (not found|no such file)
  strong_hints:
    - kernel file ~ doesn't exist in any of the searched paths

- kind: xpu_runtime_failure
  title: "Intel: `UR error`, `Native API failed`"
  cause: Intel's runtime refused a call without saying why. Likely the GPU's driver is too old for this torch, or another oneAPI is on the library path.
  fix: >-
    Update the GPU's driver and compute runtime, and don't source oneAPI's setvars.sh for a torch from pip.
    SYCL_UR_TRACE=2 shows the call that failed.
  devices: [xpu]
  hints:
    - \bur (backend failed|error)|native api failed|(level_zero|opencl) backend failed with error|triton error .ze.
    - (ze_result|ur_result|pi)_error_(unknown|unsupported_feature|invalid_(argument|value|operation|binary|kernel|null))
    - abort was called at \d{1,6} line in file
  weak_hints:
    - \b(ze_result|ur_result|pi)_error_\w|sycl::(_v1::)?\w{0,20}(exception|error)|\bl0 error|level.zero ~ (error|failed)
  unless:
    - error_(device_lost|out_of_|\w{0,20}(build|link)_|invalid_work_group)

- kind: collective_failure
  title: Several cards cannot talk to each other
  cause: The library that connects the cards failed. Likely another process died first, or the network or shared memory is not set up.
  fix: >-
    Look for an earlier error in every process's log, and try one card. Give a container the host's network and more
    shared memory (--shm-size). NCCL_DEBUG=INFO says more on NVIDIA and AMD cards.
  hints:
    - \b[nrh]ccl ?(error|system ?error|internal ?error|unhandled|remote ?error)|synfailhccl|hcclcomminitrank ~ fail|oneccl. ~ exception
    - watchdog caught collective operation timeout|distnetworkerror
    - \bgloo\S{0,60} ~ connection (closed|reset)|distbackenderror
  unless:
    - captur
