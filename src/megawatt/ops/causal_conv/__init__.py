"""The short depthwise causal convolution of recurrent layers."""
