"""The kernels of the causal convolution, which slide a window of W tokens through registers."""

from megawatt.ops.causal_conv.kernel.backward import causal_conv_backward, causal_conv_parts_backward
from megawatt.ops.causal_conv.kernel.forward import causal_conv_forward, causal_conv_parts_forward

__all__ = ["causal_conv_backward", "causal_conv_forward", "causal_conv_parts_backward", "causal_conv_parts_forward"]
