"""What a sweep came to: `summary.csv`, `best/` and `report.html`."""
