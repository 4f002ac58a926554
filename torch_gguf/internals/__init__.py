"""The private names of other libraries that have no public counterpart, one module for each library.

Each function says what it gives and why the public API cannot. `tests/test_internals.py` checks what each one means.
"""
