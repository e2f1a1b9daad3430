"""What is right, and how far from it a sound kernel may land."""
