"""What each function means for a sparse array: a plan, and then a kernel."""

from . import contraction, elementwise, indexing, rearrange, reductions, updates
