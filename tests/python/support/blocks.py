"""Saves and loads KV blocks whose bytes derive from a prompt number, so reads can be checked."""

import random

from tiffin import kv

PAGE_BYTES = 16 << 10
TOKENS = 16
LAYOUT = kv.Layout("blocks", [kv.Group("kv", range(1), "uint8", [PAGE_BYTES], TOKENS)])


def _transfer_arguments(number, count, memory):
    pages = kv.Pages(LAYOUT, [[memoryview(memory).cast("B", [count, PAGE_BYTES])]])
    return kv.Prompt(LAYOUT, [number] * (count * TOKENS)), pages, [list(range(count))]


def _bytes_of(number, count):
    return bytearray(random.Random(number).randbytes(count * PAGE_BYTES))


def save(store, number, count=8, **options):
    kv.Cache(store).save(*_transfer_arguments(number, count, _bytes_of(number, count)), **options)


def load(store, number, count=8):
    """Load the prompt, check the loaded bytes, and return the number of blocks that hit."""
    memory = bytearray(count * PAGE_BYTES)
    hit = kv.Cache(store).load(*_transfer_arguments(number, count, memory)) // TOKENS
    assert memory[: hit * PAGE_BYTES] == _bytes_of(number, count)[: hit * PAGE_BYTES]
    return hit


def prompt(number, count=8):
    return kv.Prompt(LAYOUT, [number] * (count * TOKENS))
