"""torch tensors."""

from attnloom.frontends.torch.frontend import TorchFrontend

FRONTEND = TorchFrontend()
