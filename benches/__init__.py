"""Side-by-side benchmarks. Run them with benches/run."""
