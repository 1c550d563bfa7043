"""The layers from which the decoder is built."""
