"""Runs a workload through the production step loop, on a modelled chip with a virtual clock."""
