"""DataFrames, tables, plots and Markdown pages built from stored records."""
