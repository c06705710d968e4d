"""Walkers decide which rows come next."""
