"""Lets Transformers models load their prompts' KV from a store."""

try:
    from tiffin.hf._documents import StoredDocument
    from tiffin.hf._model import CachedModel
    from tiffin.hf._probe import UnsupportedModel
    from tiffin.hf._reuse import DocumentReuse, Reuse
except ModuleNotFoundError as error:
    if error.name not in ("torch", "transformers"):
        raise
    raise ModuleNotFoundError(
        f"tiffin.hf needs {error.name}; run `pip install torch transformers`", name=error.name
    ) from error

__all__ = ["CachedModel", "DocumentReuse", "Reuse", "StoredDocument", "UnsupportedModel"]
