"""Face detection, cropping and quality measures."""
