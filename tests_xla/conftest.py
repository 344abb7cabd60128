"""torch_xla and JAX each get eight CPU devices. Both read this when they start."""

import os

os.environ.update(PJRT_DEVICE="CPU", CPU_NUM_DEVICES="8", JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="8")
os.environ.update(TPU_SKIP_MDS_QUERY="1", TF_CPP_MIN_LOG_LEVEL="2")
