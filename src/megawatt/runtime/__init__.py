"""Device properties, backend dispatch, kernel launches and autograd glue."""
