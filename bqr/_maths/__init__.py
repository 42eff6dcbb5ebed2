"""Array-level mathematics, with no knowledge of tables or formulas."""
