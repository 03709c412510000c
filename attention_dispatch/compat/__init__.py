"""What rests on private names of torch and Triton, and the names that stored files hold.

Each private name is looked up once. If one has gone, a stand-in takes its place, with one `RuntimeWarning`
where that costs anything. What `install` patches is skipped in the same way, and our kernels decline if their
runtime can't be imported. `test_private_names.py` takes the names away in turn.

The behaviour below can't be probed. Each has a test that fails if torch changes it.

- Dynamo's `TensorGuards` checks that tensors fit a plan, and must also notice autocast, dispatch modes and
  transforms. `guards.py` has a slower form in Python. (`test_plans.py`)
- Dynamo can't trace a `ContextVar`, but reads and guards a module's attributes. So `scope.state` is a module
  whose properties wrap one. (`test_compile.py`)
- For a block inside a compiled checkpoint, `tracing.assign` lifts Dynamo's ban on side effects. The change is
  undone before the checkpoint ends. (`test_checkpointing.py`)
- `install`, or any choice, wraps `CheckpointFunction.forward` and `_CheckpointFrame`, to bind their function
  to the choice and to torch's switches. (`test_checkpointing.py`)
- `install` replaces `get_fastpath_enabled`, which finds the module that asks in its caller's frame.
  (`test_fast_path.py`)
- `apply_provider` replaces the instance's `forward`, since Dynamo does not notice new hooks.
  (`test_compile.py`, `test_blocks.py`)
- `CausalBias` knows SDPA only as `F`'s attribute, so `install` wraps its `__torch_function__` for earlier
  references to SDPA. (`test_patching.py`)
- Dynamo keeps `nn.MultiheadAttention`'s forward whole, so neither guards nor the disk cache would see the
  provider. `install` has it traced. (`test_compile.py`)
- Dynamo can't trace `storage_offset`, so `tracing.starts_aligned` reads it off the fake tensor, through
  `comptime`. (`test_faults.py`)
- `auto/sdpa_layout.py` asks `torch._fused_sdp_choice` for SDPA's output strides. (`test_like_sdpa.py`)
- torch keys cuDNN's plans by the bytes of their settings, so `native_cudnn` passes a dropout of -0.0 to get
  plans that no other caller shares. (`test_like_sdpa.py`)
- `traced_graph.py` wraps the backend of the graph being traced, through `comptime`, so that each run is
  counted. (`test_meter.py`)
- Dynamo imports a function's `__name__` to find its globals, so a real library that is hidden behind its
  drop-in is renamed. (`test_replacement.py`)
- `kernels/ops/flops.py` adds our formulas to a counter that is already open. (`test_autograd_tools.py`)
- torch's own `context_parallel` finds SDPA by `__name__`, so the dispatcher has SDPA's.
  (`test_data_parallel.py`)
"""
