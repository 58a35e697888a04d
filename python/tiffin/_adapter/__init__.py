"""Code that the adapters for vLLM, LMCache, SGLang and Transformers share. It imports no engine."""
