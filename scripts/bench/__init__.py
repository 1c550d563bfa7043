"""Benchmarks. Run each as a module from the top of the checkout.

Each script holds its own targets. The tests hold those that need no clock: quantized layers take at most 0.55 times
their bfloat16 bytes, an 8-bit pool holds 1.9 times the tokens, and a dense layer on a GPU takes 11 launches for decodes
and 12 for a prompt. Nothing measures one target yet: the TPU's attention kernel should compile to no more instruction
bundles than JAX's own `ragged_paged_attention`.
"""
