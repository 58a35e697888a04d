"""Tiffin, its peers and the hardware's limits on the same work: the table of targets."""
