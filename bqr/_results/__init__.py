"""What a fit gives: predictions, summaries, reports and files."""
