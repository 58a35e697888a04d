"""A small OpenAI-compatible engine on `tiffin.hf`. Run it with `python -m tiffin.engine`."""
