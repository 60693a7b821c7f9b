"""All that depends on the processor: devices, threads, batch sizes, precision and faster kernels."""
