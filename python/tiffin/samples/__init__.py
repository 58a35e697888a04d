"""Hands samples, sets of named tensors, from inference workers to trainers. It needs NumPy."""

from tiffin.samples._put import Put
from tiffin.samples._reader import Reader, Sample
from tiffin.samples._writer import Writer

__all__ = ["Put", "Reader", "Sample", "Writer"]
