"""A simulated CUDA device, so that the GPU branches run on any machine.

    python -m tests.simulated_cuda swiftrl sft --model ...    # any module or script, with its arguments
    pytest -p tests.simulated_cuda.plugin -m gpu              # as `make test-simulated` does

The data stays on the CPU. Each storage is tagged with a device, and Python sees those tagged "cuda" as cuda:0. Mixing
devices raises as it does on a GPU. Kernel launches, host synchronisations and allocated bytes are counted, and an
allocation beyond the GPU's size raises OOM. It patches torch for good, so it needs its own process.

It has no streams, NCCL, DeepSpeed or bitsandbytes kernels, and says nothing about speed.
"""
