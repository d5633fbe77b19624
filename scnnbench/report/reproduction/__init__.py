"""Everything specific to the two papers: their published values, claims and page."""
