"""What differs between the makers of GPUs. Their driver APIs differ in little but names."""

from kernport_gpu.vendors.cuda import Cuda
from kernport_gpu.vendors.hip import Hip
from kernport_gpu.vendors.musa import Musa

VENDORS = Cuda(), Hip(), Musa()
