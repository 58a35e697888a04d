"""The implementation of `mooncake.store` and of Mooncake's two commands. Nothing here is public."""

import tiffin
from tiffin_mooncake import _native

if tiffin.__version__ != _native.VERSION:
    raise ImportError(
        f"tiffin-mooncake {_native.VERSION} cannot be used with tiffin {tiffin.__version__}; "
        "install the same version of both"
    )
