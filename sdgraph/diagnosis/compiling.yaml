# The fields and the pattern syntax are described in catalogue.py.
- kind: compile_toolchain_missing
  title: No C++ compiler, Python headers or Triton
  cause: Compiling needs a C++ compiler, Python's headers and, on a GPU, Triton. One of them is missing or broken.
  fix: >-
    Install g++ and python3-dev (or point CXX and CC at a compiler), and on a GPU the Triton made for your torch.
    --backend eager needs none of them. Nor does --backend fx, if sdgraph was installed from a wheel that has
    its CPU kernels.
  phases: [capture]
  signs:
    - invalidcxxcompiler|no working c(\+\+)? compiler|(failed to|cannot|could not|unable to) find (a )?c(\+\+)? compiler
    - compiler:? \S{1,40} is not found|\b(python|omp|cuda|crtdbg|stdlib|hip_runtime)\.h'?(. no such file| file not found)
    - cannot execute .cc1
    - cannot find a working triton|tritonmissing|no module named 'triton'|triton is not (installed|available) ~ (requir|compil)
    - ninja is required|cannot find ptxas|cuda_home environment variable is not set
    - failed to find (msvc|windows sdk|python libs)|include file '\w{1,20}\.h' not found
    - microsoft visual c\+\+ ~ is required|could not find msvc|cannot open file 'python\d{1,4}\.lib'
    - (no such file or directory|not found). '(\S{0,80}/)?(g\+\+|gcc|c\+\+|cc|clang|clang\+\+|cl|cl\.exe|nvcc|hipcc|icpx|ninja)'
    - (^|[ /])(g\+\+|gcc|c\+\+|cc|clang\+\+|clang|nvcc|hipcc|icpx). (command )?not found|'cl(\.exe)?' is not recognized
    - \b(sycl|ze_api|hip_runtime_api|cuda_runtime|cuda_fp16|stdio|stddef|assert|pyconfig|windows|vcruntime)\.h(pp)?'?(. no such file| file not found| not found)
    - cannot find -l(ze_loader|sycl|cudart|torch|omp)|cannot find (cuobjdump|nvdisasm)|ld\.lld ~ not found|tritonunavailableerror
    - >-
      '(algorithm|cstddef|cstdint|cmath|type_traits|utility|limits)' file not found
  strong_hints:
    - cannot open include file|libcuda\.so cannot (be )?found|libdevice ~ not found|can't find libdevice
    - cannot find -l(cuda|python|stdc|gomp|amdhip)
  hints:
    - cppcompileerror|c\+\+ compile error|unrecognized command.line option ~ -std=
    - command '\[?'?\S{0,80}(gcc|g\+\+|clang|cc|cl\.exe|icpx)\b && non-zero exit status && triton|inductor
    - calledprocesserror && cuda_utils\.c|hip_utils\.c|__triton_launcher\.c
    - (cuda|xpu)compileerror|failed to load newly compiled|(icpx|sycl headers?) ~ (not found|cannot find|can't find)

- kind: compile_toolchain_missing
  title: Inductor cannot read MSVC's output
  cause: Inductor likely failed to decode the compiler's messages, which are not in English, as UTF-8.
  fix: Install Visual Studio's English language pack and set VSLANG=1033. --backend fx doesn't use Inductor.
  phases: [capture]
  signs:
    - (inductorerror|backendcompilerfailed)\W[\s\S]{0,80}unicodedecodeerror|cpp_builder\.py[\s\S]{0,400}unicodedecodeerror

- kind: triton_resources
  title: A Triton kernel is too large for the card
  cause: A Triton kernel's blocks need more shared memory or registers than this card has.
  fix: >-
    Use smaller blocks or fewer stages (num_stages), or turn off the library that brings the kernel. --backend eager
    compiles none.
  signs:
    - &triton_limit out of resource. ~ (shared memory|threads|registers|tensor memory)|outofresources|uses too much shared data
    - no valid triton configs ~ (out of resource|outofmemory)|insufficient registers|shared memory size limit exceeded
  strong_hints:
    - register allocation failed
  hints:
    - too many resources requested for launch|exceeds triton maximum tensor numel|total scratch space exceeds
  context: [*triton_limit]

- kind: compile_cache_corrupt
  title: A damaged or stale compile cache
  cause: A file in a compile cache is unfinished, or was left by another version. The checkpoint is not at fault.
  fix: >-
    Run `sdgraph cache clear`, and delete ~/.triton/cache and Inductor's folder (TORCHINDUCTOR_CACHE_DIR). Give
    processes that compile at the same time a folder each.
  phases: [capture]
  signs:
    - (compil\w{1,5}|inductor|triton|kernel|recipe|graph) cache ~ (corrupt|damaged)|(corrupt|damaged)\w{0,2} ~ (compil\w{1,5}|inductor|triton|kernel|recipe) cache
    - database disk image is malformed && miopen
  strong_hints:
    - py_ssize_t_clean macro must be defined
    - &damaged_cache_file >-
      pickle data was truncated|ran out of input|jsondecodeerror|unpicklingerror|file too short|invalid elf header|badzipfile
      && codecache|torchinductor_|\.triton|triton/(runtime|compiler)|fx.?graph.?cache|autotune_cache|autograd_cache|recipe.cache
    - (no such file or directory|filenotfounderror) ~ (torchinductor_|\.triton.cache)|fx graph cache unable to load
    - dll load failed while importing (__triton_launcher|cuda_utils)
  hints:
    - pickle data was truncated
    - source code not available && inductor|triton
    - (fileexistserror|winerror 183)[^\n]{0,240}(torchinductor_|\.triton)
    - (filenotfounderror|no such file or directory)[^\n]{0,240}(torchinductor_|\.triton)|lru cache corruption|during recipe load from disk
  context: [*damaged_cache_file]

- kind: cache_dir_unusable
  title: The cache folder cannot be used
  cause: A cache folder is read-only, full, on a noexec mount, or named after a user whom the system does not know.
  fix: >-
    Point SDGRAPH_CACHE_DIR, TORCHINDUCTOR_CACHE_DIR and TRITON_CACHE_DIR (on ROCm also MIOPEN_USER_DB_PATH) at a
    writable local folder that allows execution. In a container with an unnamed user, set USER too.
  signs:
    - getpwuid\(\). uid not found|no username set in the environment
    - (permission denied|read-only file system|no space left on device|quota exceeded) ~ (cache|torchinductor|\.triton|miopen)
    - filesystem error. cannot create director\w{1,3}. (permission denied|read-only|no space)
    - cache (dir\w{0,6}|folder|path) ~ (not writ|unwrit|read-only|could not be created|noexec)|no usable temporary directory
    - could not create or locate cache dir
  strong_hints:
    - sqlite ~ (disk i/o error|unable to open|readonly|locked) && miopen
    - miopen ~ (unwritable|not writable|permission denied|read-?only|cannot open database)
    - (no space left on device|permission denied|read-only file system) && codecache|triton/runtime/cache|cache_dir_utils
    - failed to map segment from shared object
    - (access is denied|not a directory|stale file handle|resource busy) ~ (cache|torchinductor|\.triton|miopen)
  unless:
    - open memvfs

- kind: compiler_failure
  title: The compiler fails on this graph
  cause: Inductor, Triton, XLA or the vendor's graph compiler could not compile the graph. It is likely a bug or a gap in that release.
  fix: Use --backend fx or --backend eager, or try another release of torch with the Triton made for it.
  phases: [capture]
  hints:
    - loweringexception|passmanager::run failed|triton compilation failed|ptxaserror|internaltorchdynamoerror
    - triton\.compiler\.errors\.compilationerror|compilationerror. at \d|error while lowering
    - error_build_program_failure|error_program_build_failure|failed to legalize operation
    - torch_xla/csrc/(?!aten_xla_bridge|runtime)\S{1,60} ?. check failed
    - cppwrappercodegenerror|resumeprologuetracingerror|novalidchoiceserror|no choices to select|unsupportedlanguageconstruct|compiletimeassertionfailure
    - llvm error. |ptxas (fatal|error)|internal triton ptx codegen error|failures have been detected while processing an mlir pass|error encountered during parsing
    - ze_result_error_module_(build|link)_failure|error_program_link_failure|igc. internal compiler error|cannot convert ~ spir-?v
    - lowering not implemented for node|unable to lower scalar|mosaic failed to compile|internal. ret_check failure|during context .(pre|post)-optimization|xla compil\w{1,5} ~ fail
    - failed to (convert from (vhlo|shlo) to|run (stablehlo|ttirtottnn|ttnn)\w{0,30} pipeline|generate flatbuffer binary|generate binaries for)|error. '(ttir|ttnn|stablehlo|sdy|tt|ttg|arith|llvm)\.\w{1,40}' op
    - (trisc\d|ncrisc|brisc|erisc) (build|compile|link) fail|error code. 13\b && tt.xla|ttnn|pjrt|_xla|tt.metal|risc
    - cycle within synapse graph|synapse shape inference failed|synnodecreatewithid failed for node. (?!\w{0,20}(gemm|convolution))
    - (assertionerror|keyerror|nameerror|notimplementederror) && torch/_inductor/(ir|lowering|graph|scheduler|codegen/\w{1,30})\.py
    - mlir ~ (failed verification|pass pipeline|pass manager failed)|failed to (run|verify) ~ mlir|\bmlir::[^\n]{0,200}assertion
    - bad statusor access. internal. error code. 13\b
  weak_hints:
    - inductorerror|backendcompilerfailed
    - torch\._(inductor|dynamo)\.exc\.\w|backend=.\w{1,20}. raised|triton\.(compiler|runtime)\.errors\.\w|torchruntimeerror
    - (error|exception)\W && torch._(inductor|functorch).\w{1,40}(.\w{1,40})?\.py|triton.(compiler|backends).
    - \b(internal|invalid.argument|unimplemented)\W ?\w|expected comparison type && xlaruntimeerror|jaxruntimeerror|statusor|non-ok-status|torch_xla|device=tpu|\bhlo\b
    - module.pt_(bridge|lazy|eager|synhelper) ~ (exception|error|fail)|synstatus[ =]{1,3}[1-9]|\[habana\S{0,20} ~ (error|fail)
