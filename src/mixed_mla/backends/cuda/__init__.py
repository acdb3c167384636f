"""What any NVIDIA card runs: NVRTC, the driver, and the small kernels. Other back ends build on it."""
