"""A file's tensors by name: loading and saving them, and putting them into a module of any kind."""
