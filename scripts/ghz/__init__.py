"""The load test that `scripts/loadtest` runs, and its ready ghz configs."""
