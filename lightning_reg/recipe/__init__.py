"""From a recipe file to the objects that train."""
