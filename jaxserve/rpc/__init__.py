"""Translation between our own types and the messages of `jaxserve.v1`, for the server and the clients alike."""
