"""Norms, moments and the SNR. Their public names are in `gradvar`."""
