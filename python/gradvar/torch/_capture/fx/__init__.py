"""The backward pass of what torch.compile has made into one autograd node."""

from gradvar.torch._capture.fx.takeover import listen

__all__ = ["listen"]
