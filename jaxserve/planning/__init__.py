"""`jaxserve plan`: what a model would be on a TPU slice, found without one."""
