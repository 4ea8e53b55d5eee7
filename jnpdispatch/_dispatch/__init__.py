"""Dispatch: ``function`` finds operands, ``resolve`` picks handlers, ``table`` holds them."""
