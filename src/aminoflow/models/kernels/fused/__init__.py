"""Triton kernels for bf16 and FP8 on Hopper GPUs. Importing these modules needs Triton."""
