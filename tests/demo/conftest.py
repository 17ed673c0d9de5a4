from tests.support.gpt2 import small

__all__ = ["small"]
