"""Array interchange, devices and kernel launchers. Private."""
