"""The default fit of a ``(1 | g)`` with many thousands of groups.

The ordinary climb makes a matrix of groups by shared weights, and goes over it many times in each
step. Here a *core* of groups is sampled, which has every group of any leverage. It gives the start,
and the curvature in the shared weights. The gradients, and each group's own curvature, come from
all the rows, so the top is the same.
"""
