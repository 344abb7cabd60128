"""What the GPU back ends share: compiling and launching kernels, code for variants, and the schedule."""
