"""Running decisions on a camera, a stream or a video."""
