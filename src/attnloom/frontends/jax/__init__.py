"""JAX arrays. This is imported as soon as JAX is, so that a mask is a pytree before any call has been made."""

from attnloom.frontends.jax import batching, derivatives, pytrees, tracing
from attnloom.frontends.jax.frontend import JaxFrontend

FRONTEND = JaxFrontend()
for _part in (batching, derivatives, pytrees, tracing):
    _part.register()
