"""`jaxserve plan`: what a model would be on a TPU slice or on GPUs, found without them."""
