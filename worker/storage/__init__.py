"""A model's files on the Hub, in S3 and in archives, and the caches that keep them on disk."""
