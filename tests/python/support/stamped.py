"""Values that follow from a number, so that another process can check them."""

import random


def content(stamp):
    generator = random.Random(stamp)
    return generator.randbytes(8 + generator.randrange(1 << generator.randrange(8, 19)))
