"""An independent implementation of block keys, written only from docs/reference/formats.md."""

import hashlib
import struct


def digest(*fields):
    sha256 = hashlib.sha256()
    for tag, value in fields:
        if isinstance(value, int):
            value = struct.pack("<Q", value)
        elif isinstance(value, str):
            value = value.encode()
        sha256.update(tag.encode() + len(value).to_bytes(7, "little") + value)
    return sha256.digest()[:16]


def packed(code, numbers):
    return struct.pack(f"<{len(numbers)}{code}", *numbers)


def block_keys(case):
    fields = [("V", "tiffin-kv-1"), ("M", case["model"]), ("R", case["revision"])]
    for group in case["groups"]:
        fields += [
            ("G", group["name"]),
            ("A", group.get("attention", 0)),
            ("L", packed("I", group["layers"])),
            ("D", group["dtype"]),
            ("B", group["block_tokens"]),
            ("S", packed("Q", group["page_shape"])),
            ("F", group["page_format"]),
            ("N", group["shards"]),
        ]
        for tag, name, default in (
            ("W", "window", 0),
            ("C", "context_shards", 1),
            ("P", "stage", 0),
        ):
            if group.get(name, default) != default:
                fields.append((tag, group[name]))
        if "canonical" in group:
            fields.append(("K", 1))
    layout = digest(*fields)
    fields = [("Y", layout), ("g", case["group"]), ("h", case["shard"])]
    if canonical := case["groups"][case["group"]].get("canonical"):
        layers = len(case["groups"][case["group"]]["layers"])
        fields += [("b", 0), ("e", next(filter(None, canonical["stage_layers"]), layers))]
    part = digest(*fields)
    link = digest(("Y", layout), ("a", case["adapter"]), ("s", case["salt"]))
    size = case["groups"][case["group"]]["block_tokens"]
    media = sorted((item["offset"], item["length"], item["id"]) for item in case["media"])
    keys = []
    for start in range(0, len(case["tokens"]) - size + 1, size):
        fields = [("p", link), ("t", packed("I", case["tokens"][start : start + size]))]
        for offset, length, name in media:
            if start <= offset < start + size:
                fields += [("m", name), ("o", offset), ("l", length)]
        link = digest(*fields)
        keys.append(bytes(a ^ b for a, b in zip(link, part, strict=True)).hex())
    return keys
