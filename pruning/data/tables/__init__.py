"""CSV, TSV, JSON and Parquet tables of text or numeric features."""
