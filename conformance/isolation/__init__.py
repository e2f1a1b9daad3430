"""A supervisor of processes. It knows no job: each request names its own handler."""
