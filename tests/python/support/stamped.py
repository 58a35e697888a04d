"""Generates values from a seed, so that another process can check them."""

import random


def content(seed):
    generator = random.Random(seed)
    return generator.randbytes(8 + generator.randrange(1 << generator.randrange(8, 19)))
