"""What happens inside a worker: inputs, kernel, reference, checks."""
