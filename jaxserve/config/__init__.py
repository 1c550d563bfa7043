"""The user's options, and the description of a model and of its split over devices."""
