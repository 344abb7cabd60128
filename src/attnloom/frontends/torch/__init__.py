"""torch tensors. Importing this registers the operator that exported models name."""

from torch import SymFloat, SymInt

from attnloom.expr.nodes import Type
from attnloom.expr.values import NUMBER_TYPES
from attnloom.frontends.imports import import_after
from attnloom.frontends.torch.frontend import TorchFrontend

NUMBER_TYPES.update({SymInt: Type.INT, SymFloat: Type.FLOAT})
FRONTEND = TorchFrontend()
import_after("torch._dynamo", "attnloom.frontends.torch.dynamo")
