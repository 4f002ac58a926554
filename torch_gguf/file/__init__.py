"""The GGUF container: its header, its shards, the memory map and the writer."""

from torch_gguf.file.header import TensorInfo
from torch_gguf.file.reader import GGUFFile
from torch_gguf.file.writer import PendingTensor, write_file

__all__ = ["GGUFFile", "PendingTensor", "TensorInfo", "write_file"]
