"""Components that change how fastk trains. Importing this package registers them."""

from fastk_engine_example import faded_print, pixelwise, sam, shuffled

__all__ = ["faded_print", "pixelwise", "sam", "shuffled"]
