"""The patching of a user's model: `optimize`, `restore`, `explain` and `verify`."""
