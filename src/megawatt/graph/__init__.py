"""Traces a module's forward into the IR, fuses it by rules, and replays it for as long as its guard holds."""
