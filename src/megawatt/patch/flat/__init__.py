"""Runs the layers of a padded batch on its tokens alone, as one row of a few fixed lengths."""
