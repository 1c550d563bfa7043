"""Makes workloads, sends them to a running server, and reports on measured or modelled runs."""
