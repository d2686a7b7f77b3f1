"""CSV, TSV, Excel, JSON, Parquet and Arrow tables of text or numeric features."""
