"""The backward pass of what torch.compile has made into one autograd node."""

from gradvar.torch._capture.compiled.takeover import OPERATION, Listener, listen

__all__ = ["OPERATION", "Listener", "listen"]
