"""The papers' figures, drawn with matplotlib."""

# By kind, the module whose function `draw_KIND` converts a FigureRequest to a Figure.
KINDS = {
    **dict.fromkeys(("roc", "det", "scores", "learning", "shots", "failures"), "score_figures"),
    **dict.fromkeys(("umap", "tsne"), "embedding"),
    "augment": "augmentation",  # which takes a config instead
    "attention": "relevance",
    "map": "face_maps",
    "landscape": "landscape",
    "similarity": "similarity",
}
