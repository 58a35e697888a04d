"""Implements `tiffin bench`, which compares Tiffin with the hardware's limits in one run."""
