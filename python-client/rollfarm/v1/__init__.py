"""The messages of the farm's gRPC API, `rollfarm.v1`."""
