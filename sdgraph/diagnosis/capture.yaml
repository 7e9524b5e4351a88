# The fields and the pattern syntax are described in catalogue.py.
- kind: capture_unsupported_op
  title: An operation is not permitted during capture
  cause: >-
    The stage does something that a device graph cannot record: it waits for the device (.item(), a boolean mask,
    nonzero) or runs an operator on the host.
  fix: Run it without a device graph (--backend fx or --backend eager), or keep that operation out of the wrapped module.
  phases: [capture]
  signs:
    - cpu fallback ~ (not supported|not allowed) ~ captur
    - (not supported|not allowed|unsupported|not permitted|cannot be (called|used)) ~ (during|while|under|inside) ~ (graph|stream) (captur|record)
    - cannot be called for a queue which is recording|cannot be used ~ command graph|generator used during capture
    - (reads|synchronization) ~ not supported during trace capture|cannot be graph captured|if you need this call to be captured
    - (event|host) ~ not supported during trace capture|graph ~ recording ~ (wait|host task) ~ (cannot|not supported)|wait cannot be called for
  strong_hints:
    - not permitted (when|while|on) ~ captur|stream_?capture_?unsupported
    - (hip|cuda)errorcapturedevent|last recorded in a capturing stream|(during|inside) ~ graph capture ~ (is )?not (supported|allowed|permitted)
    - (cannot|can't) call ~ (during|while) ~ captur|not yet available for use with (the )?sycl graph
  hints:
    - previous error during capture|capture_?(status)?_?invalidated|capturing stream has unjoined work
    - skipping cudagraphs due to ~ (incompatible op|mutat)
    - skipping cudagraphs due to ~ (input storage mutation|graph with symbolic|disabling cudagraphs|custom op)|capture_end && invalid capture\.
  context:
    - \.item\(\)|nonzero|masked_select|\.tolist\(\)|synchronize\(

- kind: capture_host_copy
  title: A copy from the host during capture
  cause: A tensor is made on the CPU and copied to the device inside the captured code, as ldm's timestep embedding does.
  fix: Create it on the device, or once before the call and pass it in. --backend eager runs the code as it is.
  phases: [capture]
  signs:
    - copy between cpu and \w{1,8} tensors during ~ captur|unless the cpu tensor is pinned
    - skipping cudagraphs due to cpu device
  strong_hints:
    - writes are not supported during trace capture
    - &copy_in_capture >-
      (when|while) stream is capturing|error during capture|capture_?(status)?_?(invalidated|unsupported)
      && \.to\((device|[\w.]{1,30}\.device|.cuda)|\.cuda\(\)|\.cpu\(\)|torch\.(as_)?tensor\(|timestep_embedding|memcpy
    - (host.to.device|device.to.host|h2d|d2h|pageable|unpinned|memcpy) ~ (during|while|inside) ~ captur && error|fail|not |cannot
  hints:
    - status != \w{0,30}:{0,2}(cuda|hip)streamcapturestatusinvalidated
    - capturestatusinvalidated
  context: [*copy_in_capture]

- kind: capture_lazy_init
  title: A library set itself up during capture
  cause: >-
    A library (BLAS, MIOpen, cuDNN, Triton) made a handle or searched for a kernel in the middle of the capture,
    because no warm-up had run on that stream.
  fix: >-
    Warm up on the stream that is captured. On ROCm, try MIOPEN_FIND_MODE=FAST and turn off MIOpen's search timeout
    (MIOPEN_NAIVE_TIMEOUT). --backend fx or --backend eager needs no device graph.
  phases: [capture]
  signs:
    - binaries during trace capture|not yet in program cache
  strong_hints:
    - &library_in_capture >-
      stream is capturing|error during capture|capture_?(status)?_?(invalidated|unsupported)
      && miopen|hipblas|rocblas|cublas_?(create|status)|cudnn_?(create|status|find)|autotun|cufft|cusolver|lazy.?init|moduleload
    - hip error. 'operation not permitted when stream is capturing'
    - cannot call ~ during ~ capture && dynamo|inductor
    - cublas_status_not_initialized && captur|cuda\.graph
    - program cache miss ~ (forbidden|not allowed)
    - (initiali[sz]|autotun|compil)\w{0,8} ~ during ~ (graph|stream) capture && warm.?up && error|fail
  context: [*library_in_capture, "capturing'\\(900\\)", current_seed && dynamo]

- kind: capture_wrong_device
  title: Every replay returns the same result, or the graph is empty
  cause: The capture ran on another GPU or stream than the model's, so it failed or recorded nothing.
  fix: >-
    Keep the model and its inputs on one device and name it (--device cuda:1), or show the process a single card with
    CUDA_VISIBLE_DEVICES.
  phases: [capture, replay]
  signs:
    - must be captured on a non-default stream|capture must end on the same stream|stream_?capture_?unmatched
    - skipping cudagraphs due to multiple devices
  strong_hints:
    - (cuda|hip|xpu|hpu) ?graph is empty|captured on (the )?wrong (device|stream)
    - capture was not ended in the same stream|default cuda rng generator on current device at capture end
  hints:
    - stream is capturing
    - replay ~ (same|old|stale|identical|unchanged|previous) (output|result|image|picture|value)s?\b(?! as eager)
    - (output|result)s? ~ (never|not|n't) (change|update) ~ replay|replay ~ (does nothing|no-op|(never|not|n't) (change|update))
    - empty graph && replay|captur
  context:
    - cuda:[1-9]|second gpu|another gpu

- kind: capture_wrong_device
  title: Another stream or thread interfered with the capture
  cause: Work on another stream, likely the default one or another thread's, was tied to the stream being captured.
  fix: >-
    Keep other threads off the device during a capture, and capture on a non-blocking stream that all the work uses.
    --backend fx or --backend eager needs no device graph.
  phases: [capture]
  signs:
    - &other_stream >-
      legacy stream depend on a capturing|uncaptured work in another stream|capture sequence ~ (another|different) thread|merge of separate capture sequences|stream_?capture_?(implicit|wrong_?thread|isolation|merge)
  context: [*other_stream]

- kind: capture_allocator
  title: The allocator does not work with the graph
  cause: >-
    The graph's memory pool is not as torch expects. Likely the allocator is cudaMallocAsync, or a tensor or pool was
    kept or freed outside the graph's control.
  fix: >-
    Use torch's own allocator: unset PYTORCH_CUDA_ALLOC_CONF and PYTORCH_ALLOC_CONF (ComfyUI has a flag that disables
    CUDA malloc). If the error persists, compile without "reduce-overhead", or use --backend fx.
  phases: [capture, replay]
  signs:
    - cudamallocasync does not (yet )?support|uncaptured allocation during graph capture|use_count > 0 internal assert
    - in the cudagraph pool not tracked|data ptrs are not allocated in pool|tensor deallocate during graph
    - cudagraph capture requires the caching allocator|expected dead indices before graph|live storage data ptrs ~ not accounted
  hints:
    - expandable_segments && (cuda|hip).?graph|captur && error|assert
    - checkpointpoolstate|setcheckpointpoolstate|curr_block->(next|allocated) ~ assert|graph_pools\S{0,20} internal assert
    - expected curr_block->\w{1,20} ~ to be true|cachingallocator\.cpp ~ (mempool|private_pool|graph_pool)

- kind: capture_poisoned_state
  title: Everything fails after a failed capture
  cause: An earlier failed capture or kernel left the device or its random generator unusable in this process.
  fix: Start a new process, with --backend eager if it happens again. --debug finds the first error.
  restart: true
  phases: [capture, replay]
  signs:
    - offset increment outside graph capture|offset increment ~ outside ~ captur
  strong_hints:
    - captures_underway ~ (assert|fail)|already recording to mempool|generator ~ (still|stuck) ~ captur
    - expected (the )?(generator|state) ~ not ~ captur|cannot register the state during capturing
  hints:
    - illegal memory access|misaligned address|unspecified launch failure && \breplay|cuda.?graph|graph capture
    - after (a |the )?(failed capture|capture fail) ~ (every|all|later|random|eager) ~ (fail|crash|raise)
    - >-
      without a preceding successful capture|graph:: (graph )?capture (already )?in progress

- kind: graph_output_overwritten
  title: A replay overwrote an earlier result
  cause: A graph writes each result to the same memory, and an earlier result was still in use.
  fix: >-
    Clone each output before the next replay (GraphRunner.wrap does). Don't put torch.compile's "reduce-overhead"
    mode inside a wrapped module.
  phases: [replay, output]
  signs:
    - overwritten by (a |the )?(subsequent|later|next) (run|replay|call)|tensor output of cudagraphs
    - call torch\.compiler\.cudagraph_mark_step_begin
  hints:
    - (output|result|embedding|buffer)s? ~ (overwritten|clobbered) && replay|cuda.?graph|hpu.?graph
    - replay ~ (overwr[io]te|clobber)

- kind: graph_break
  title: The model cannot be traced as one graph
  cause: >-
    The tracer met code that it cannot follow, such as a branch on a tensor's value, logging, or an unknown Python
    object.
  fix: >-
    Use --backend eager, or a device graph, which needs no trace. In your own module, remove the .item() or branch that
    the error points to, and pass and return only tensors, plain values and containers of them.
  phases: [capture]
  signs:
    - neither a tensor, a plain value nor a container|opaquevalueerror
    - guardondatadependentsymnode|could not (guard on|extract specialized integer from) data-dependent|pendingunbackedsymbol
    - (datadependentoutput|dynamicoutputshape|unsupportedoperator)exception|data.dependent (branching|control flow|jump)
    - _dynamo\.exc\.(unsupported|usererror)|dynamic control flow is not supported|proxy\.traceerror|symbolically traced variables cannot
    - graph break(:| in user code| from| due to| reason| under)|in skip_?files|function marked as skipped
    - call_(function|method) \w{1,40}variable\(|dynamo (does not know how|cannot|can't|could not|failed) (to )?trace
    - \bunsupported. ~ (call_function|call_method|tensor\.item|builtin|generic_jump|dynamic shape operator)
    - _dynamo\.exc\.(stepunsupported|unsafescriptobject|infinitegenerator|condopargsmismatch)|attempted to (call|inline) ~ marked as skipped
    - torch\.compile with fullgraph=true ~ (no compiled frames|graph break)|could not guard on data.dependent|tracer(bool|array|integer)conversionerror|concretizationtypeerror
  strong_hints:
    - cannot access data pointer of tensor \(e\.g\. faketensor|\.numpy\(\) is not supported for tensor subclasses
    - ^unsupported:\s\w|not supported for non-export|observedexception|torch\._dynamo\.exc\.(observed|uncapturedhigherorder)
  hints:
    - (\b[1-9]\d{0,4}|many|hundreds of|dozens of|lots of) graph.breaks|graph.break count. [1-9]
    - please convert all tensors to faketensors|developer debug context|constraints violated \(|constraintviolationerror

- kind: side_effects
  title: A stage keeps state or draws random numbers
  cause: >-
    The call does something besides computing its result, such as counting, keeping a tensor or drawing noise, and a
    replay would leave that out.
  fix: >-
    The results are right as they are. For speed, remove the hook, cache or counter that the error names, call .eval(),
    or pass noise in as a tensor; the stage is then captured again.
  phases: [capture]
  signs:
    - sideeffecterror|the call (draws random numbers|writes to ~ in place|changes \S{1,200}$)

- kind: result_mismatch
  title: A captured graph's result differs from eager
  cause: >-
    The captured graph's result differed from the eager module's by more than rounding explains, so the graph was not
    used. A compiler or a graph rewrite is at fault, or the module depends on something that sdgraph can't see.
  fix: >-
    sdgraph falls back to the next backend, and checks its results too. If the model's code is unmodified, report this
    as a bug, with the output of `sdgraph doctor`.
  phases: [capture]
  signs:
    - mismatcherror|output( \d{1,4})? differs from eager
  unless:
    - after a change of weights
    - &too_coarse toocoarseerror|with int16 products, ~ differs from eager
- kind: too_coarse
  title: Mixed precision is not accurate enough for a stage
  cause: >-
    The int16 products of --precision mixed were too far from float32 for these weights or inputs, so the stage now
    uses float32 products.
  fix: The results are right, and nothing needs doing. --precision full skips the attempt.
  phases: [capture, replay]
  signs: [*too_coarse]

- kind: missed_write
  title: A graph went on reading old weights
  cause: The weights were edited, and the captured graph went on reading the old ones.
  fix: Edit weights in place under torch.no_grad(), and not through .data.
  phases: [replay]
  signs:
    - missedwriteerror|after a change of weights, ~ differs from eager

- kind: recompile_per_shape
  title: It compiles again and again
  cause: Each new shape or Python value compiles a new graph; past its limit torch.compile runs eagerly.
  fix: >-
    Keep --H, --W and --n_samples the same between requests, and pass values that change (timestep, guidance scale)
    as tensors. For your own torch.compile calls raise torch._dynamo.config.recompile_limit.
  phases: [capture, replay]
  signs:
    - hit config\.(accumulated_)?(recompile|cache_size)_limit|recompilelimit(hit|exceeded)|cachelimitexceeded
    - (recompile|cache_size)_limit (reached|exceeded|hit)|recompileerror
    - compiletime too frequent|recording too many cudagraphs|observed \d{1,4} distinct sizes|too many (recompil|different graphs)
    - failonrecompilelimithit|compilation cause. ~ too frequent
  strong_hints:
    - recompiling function \S{1,80} in
  hints:
    - (recompil\w{1,6}|compil\w{1,6} (a new graph|again)) ~ (every|each) (new |single |denoising |input )?(step|iteration|shape|call|size|resolution|prompt|batch|time)
    - (every|each) ~ (step|iteration|shape|size|resolution) ~ (recompil|new compil)|keeps recompiling|constant recompil

- kind: graph_inputs_changed
  title: A replay got other inputs than the capture
  cause: A graph keeps the shapes and addresses that it was captured with, and an input or a weight now has others.
  fix: >-
    Capture a graph for each shape, and copy new values into the captured tensors (GraphRunner.wrap does both). Don't
    move, offload or replace weights after the capture.
  phases: [replay]
  signs:
    - mark user input sizes is not same|(static input|cudagraph managed tensor) data pointer changed
    - input addresses for cudagraphs are different during replay

- kind: capture_failure
  title: A device graph fails in another way
  cause: The device's graph could not be built, updated or launched. Likely torch, the driver or an extension mishandles this graph.
  fix: >-
    Run without a device graph: --backend fx or --backend eager, or torch.compile without "reduce-overhead". If that
    works, try a newer torch and driver.
  phases: [capture, replay]
  hints:
    - (cuda|hip)_?graph(instantiate|launch|execupdate|upload)\w{0,20}[^\n]{0,160}(fail|error)|graph update was not performed|graphexecupdatefailure
  weak_hints:
    - (cuda|hip|xpu|hpu) ?graph\w{0,20}(::|\.h|\.cpp|\.py)|cudagraph_trees|capture_(begin|end)\b|(cuda|hip)stream(begin|end)capture && error|assert|failed
