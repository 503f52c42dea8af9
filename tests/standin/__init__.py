"""A stand-in for CUDA, which gives the CPU build of torch two GPUs. docs/development.md says what it cannot show.

It models three things:

- Devices. Each has a generator, and mixing devices or using CUDA after a fork raises.
- The order of streams. Kernels run at once, but a vector clock for each stream says what a GPU would have promised.
  A non-blocking copy to the host holds NaN until the host has waited for it.
- NCCL. gloo carries the values. A collective whose peer is gone never ends, nor does the work behind it, and the
  watchdog aborts the process unless TORCH_NCCL_ASYNC_ERROR_HANDLING is 0 or 2. No real NCCL has been compared with it.

It compiles once into build/standin, and uses torch's private C++, so tests/gpu/test_standin.py fails on another release
of torch. Every Python that the command starts gets STANDIN_GPUS devices. STANDIN_WATCHDOG is the seconds from a lost
peer to the abort, and STANDIN_LOG a folder for these events, of which the first two fail a test:

    race                              two streams use a tensor, one of them writes, and nothing orders them
    early-free                        memory may be handed out again while another stream uses it
    sync, event-wait                  the host waits for a stream or an event
    peer-lost, peer-stalled, blocked  a collective will never end, or a thread waits for it
    lazy-load                         a kernel is first launched while a collective is stuck, which on a GPU may block
    collective, pickle, pin           NCCL carries tensors or a Python object, or memory is pinned

tests/gpu/test_waits.py skips each wait in launcher's source in turn, with STANDIN_LEAVE_OUT=file:line, and expects a
test to fail.
"""
