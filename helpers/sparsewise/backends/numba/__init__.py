"""The fused CPU kernels. `calls` is the backend."""
