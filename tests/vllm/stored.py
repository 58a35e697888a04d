"""Counts what the connector has stored, apart from the descriptions of its namespaces."""

from tiffin.vllm._description import DESCRIPTION_KEY


def _descriptions(store):
    found = (store.namespace(one.name).get(DESCRIPTION_KEY) for one in store.namespaces())
    return [value for value in found if value is not None]


def _namespaces(store):
    """Only the events name the namespaces of salts."""
    names, events, cursor = set(), [], ""
    while not any(event.type == "synced" for event in events):
        events, cursor = store.events(cursor, resync=True)
        names.update(event.namespace for event in events)
    return names


def kv_objects(store):
    """In the canonical form, each block of 16 tokens has an object for each head."""
    listed = (store.namespace(name).blocks().keys() for name in _namespaces(store))
    return sum(map(len, listed))


def kv_put_bytes(store):
    return store.stats()["put_bytes"] - sum(map(len, _descriptions(store)))
