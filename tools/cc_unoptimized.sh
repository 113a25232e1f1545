#!/bin/sh
# Triton builds a launcher for each kernel with -O3, which takes nearly three times as long. The last -O counts.
exec cc "$@" -O0
