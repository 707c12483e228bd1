"""Making datasets of files of records, whatever their format."""
