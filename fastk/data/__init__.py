"""From files on disk to face crops, captions and batches."""
