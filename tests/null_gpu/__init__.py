"""A GPU that computes nothing, on which the real CUDA build of torch runs without any hardware.

The dispatcher, autocast, the allocator, the choice of attention, Inductor, Triton, DDP, FSDP and ProcessGroupNCCL are
real. Kernels and collectives are counted and dropped. So a test here can show control flow, devices, counts and memory.
It can never show values, races between streams or time. cuDNN, cuSOLVER's results and CUDA graphs are not imitated.

`stub/` is the library, `build` compiles it, `machine` starts processes on it, and `counters` reads what they launched.
"""
