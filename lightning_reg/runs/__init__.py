"""One run of a recipe, from its file to its report and its predictions."""
