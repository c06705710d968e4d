"""The dashboard and the metrics. `metrics` needs nothing from the `web` extra."""
