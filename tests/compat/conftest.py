from tests.torch_frontend.conftest import seeded

__all__ = ["seeded"]
