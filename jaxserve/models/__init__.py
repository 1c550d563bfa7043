"""The decoder in Flax NNX, how it is split over devices, and how its weights load."""
