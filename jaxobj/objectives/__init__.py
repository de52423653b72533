"""From a scalar loss to its derivatives, a safe curvature and its minimiser."""
