"""Where a model's files come from: the Hub, S3 or an archive."""
