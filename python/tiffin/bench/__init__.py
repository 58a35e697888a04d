"""`tiffin bench`: the store beside the machine's own limits, in one run."""
