"""Real servers, real processes and a faulty network for tests and benchmarks."""
