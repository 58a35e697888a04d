"""Each module in this package measures one feature of Tiffin."""
