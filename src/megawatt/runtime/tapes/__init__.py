"""What a call allocates and launches, recorded once and then replayed without the Python that worked it out."""
