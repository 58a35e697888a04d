"""`tiffin bench serving` load-tests an OpenAI-compatible engine with a cold and a warm store."""
