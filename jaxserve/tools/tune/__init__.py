"""`bench kernels`: checks, times and tunes attention on the device at hand."""
