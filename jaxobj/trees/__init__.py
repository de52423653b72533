"""Growing one tree from gradients and Hessians, and walking trees."""
