"""The formulas behind the routes: transforms, Kronecker factors, low rank and blocks."""
