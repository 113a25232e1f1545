"""The networks, pipelines and schedulers of diffusers."""
