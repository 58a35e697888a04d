"""`tiffin bench serving`: any OpenAI-compatible engine under load, with a cold and a warm store."""
