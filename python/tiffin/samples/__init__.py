"""Passes samples from inference workers to trainers through a store. Requires NumPy.

A sample is a dict of named tensors. A `Writer` stores samples, and a `Reader` waits for them.
"""

from tiffin.samples._put import Put
from tiffin.samples._reader import Reader, Sample
from tiffin.samples._writer import Writer

__all__ = ["Put", "Reader", "Sample", "Writer"]
