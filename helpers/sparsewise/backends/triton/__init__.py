"""The fused GPU kernels. `calls` is the backend."""
