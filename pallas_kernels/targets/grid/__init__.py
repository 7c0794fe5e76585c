"""The portable target: a Pallas grid with BlockSpecs and VMEM scratch, for TPU and for the CPU."""
