"""torch tensors. Importing this registers the operator that exported models name."""

from torch import SymFloat, SymInt, export

from attnloom.backends.protocol import Statistics
from attnloom.expr.nodes import Type
from attnloom.expr.variant import NUMBER_TYPES
from attnloom.frontends.imports import import_after
from attnloom.frontends.torch import tracing
from attnloom.frontends.torch.frontend import TorchFrontend

NUMBER_TYPES.update({SymInt: Type.INT, SymFloat: Type.FLOAT})
export.register_dataclass(Statistics, serialized_type_name="attnloom.Statistics")
FRONTEND = TorchFrontend()
tracing.register()
import_after("torch._dynamo", "attnloom.frontends.torch.dynamo")
