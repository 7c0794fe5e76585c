"""The portable target: a Pallas grid with BlockSpecs and VMEM scratch, for TPU and for the CPU."""

from pallas_kernels.targets.grid.call import check_for_tpu, launch, tpu_order, vmem_bytes

__all__ = ["check_for_tpu", "launch", "tpu_order", "vmem_bytes"]
