"""`bgops check`: finds what would fail, without writing anything. `survey.findings` is the way in."""
