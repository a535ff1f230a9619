"""Dataset curation: deduplication, clustering, similarity search, issue detection and active learning."""
