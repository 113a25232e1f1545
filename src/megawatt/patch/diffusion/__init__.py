"""Reads a module into a program and a scheduler into a table, and keeps them true to what they came from."""
