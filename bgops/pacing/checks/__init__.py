"""The pacing checks, one in each module. `bgops.pacing.pacer` lists them in the order in which they are asked."""
