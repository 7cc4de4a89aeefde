"""The Triton kernels. Their grids depend on shapes alone, so a graph can hold them. `gpu.py` launches them."""
