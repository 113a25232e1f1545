"""The attention, the loss and the generate method of the models of transformers."""
