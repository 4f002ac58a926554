"""The exception for faulty files."""


class GGUFError(ValueError):
    """A GGUF file is damaged, or holds something that cannot be loaded."""
