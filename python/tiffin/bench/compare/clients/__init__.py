"""The client processes. They also run in the peers' environments, which have no Tiffin.

So this folder imports nothing from above, and imports each system only where it is used.
"""
