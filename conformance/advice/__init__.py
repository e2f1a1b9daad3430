"""What comes with a failing cell: a workaround that was tried, and a script that shows the fault."""
