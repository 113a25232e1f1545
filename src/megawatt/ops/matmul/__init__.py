"""Matrix products, with the work that follows each in its epilogue."""
