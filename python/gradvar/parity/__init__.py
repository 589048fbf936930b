"""The variance of the gradient over parities. Its public names are in `gradvar`."""
