"""From gradients and Hessians to leaf weights, gains and the best split."""
