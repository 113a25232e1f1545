"""The one-token recurrences have no spec, since the generic tests need a backward and unchanged inputs."""

from megawatt.ops.spec import Spec

SPECS: list[Spec] = []
