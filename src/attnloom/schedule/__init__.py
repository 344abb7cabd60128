"""Which tiles a mask leaves empty, partial or full."""
