"""From photos and clips to decisions."""
