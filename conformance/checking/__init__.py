"""A live callable and a task in, a verdict out. It knows no matrix, worker or pytest."""
